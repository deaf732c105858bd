"""Node 0's side: it admits the other nodes, and reaches their shards through sockets of its own."""

import asyncio
import contextlib
import logging
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from graft_common.errors import LaunchError
from graft_launcher.cluster.addresses import (
    free_port,
    host_and_port,
    host_of_peer,
    interface_of,
    own_host_toward,
)
from graft_launcher.cluster.certificates import derive_identity
from graft_launcher.cluster.session import Session, SessionEndedError
from graft_launcher.cluster.transport import KEEPALIVE, SILENCE_SECONDS, new_channel, new_server
from graft_launcher.cluster.tunnel import Peer, TunnelService, open_entrance
from graft_launcher.config.flags.nodes import NodeFlags
from graft_launcher.config.network import is_ip_address
from graft_launcher.planning.node_view import View, disagreement
from graft_launcher.processes.waiting import first_of, in_background
from graft_proto.node_pb2 import JoinReply, NodeMessage, PingNodeReply
from graft_proto.node_pb2_grpc import (
    ClusterServicer,
    add_ClusterServicer_to_server,
    add_TunnelServicer_to_server,
)
from graft_proto.shard_pb2 import Description, LoadRequest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Member(Peer):
    host: str
    descriptions: list[Description]


class Leader(ClusterServicer):
    def __init__(self, flags: NodeFlags, shards_per_node: int, folder: Path, store_socket: Path) -> None:
        self._ranks = range(1, flags.nnodes)
        self._entrances = {
            (rank, f"shard-{shard}"): folder / f"node-{rank}-shard-{shard}"
            for rank in self._ranks
            for shard in range(shards_per_node)
        }
        self.sockets = list(self._entrances.values())
        self._flags = flags
        self._store_socket = store_socket
        self._server: grpc.aio.Server | None = None
        self._open_entrances: list[asyncio.Server] = []
        self._joined: dict[int, Member] = {}
        # Those whose shards are part of the group that runs now.
        self._serving: list[Member] = []
        self._changed = asyncio.Event()

    async def listen(self, view: View) -> None:
        flags, secret, self._view = self._flags, self._flags.node_secret, view
        assert flags.master_addr and secret
        self._identity = await in_background(lambda: derive_identity(secret))
        # A name may stand for the loopback interface here, or for a service in front of this node.
        host = flags.master_addr if is_ip_address(flags.master_addr) else ""
        try:
            self._server, _ = new_server(host, flags.master_port, self._identity, KEEPALIVE)
        except OSError as error:
            raise LaunchError(
                f"Cannot listen for nodes on {flags.master_addr} port {flags.master_port}: {error.strerror}. "
                "On node 0, --master-addr must be its own, and --master-port free."
            ) from None
        add_ClusterServicer_to_server(self, self._server)
        add_TunnelServicer_to_server(TunnelService(self._store_exit), self._server)
        await self._server.start()

    async def close(self) -> None:
        for entrance in self._open_entrances:
            entrance.close()
        if self._server:
            await self._server.stop(None)

    async def wait_for_nodes(self) -> list[Description]:
        """Waits for every node, however long. Returns their shards' descriptions, in order."""
        for (rank, target), socket in self._entrances.items():
            if not socket.exists():  # At first, and after the private folder has been restored.
                self._open_entrances.append(await open_entrance(socket, target, partial(self._member, rank)))
        while missing := [rank for rank in self._ranks if not self._member(rank)]:
            logger.info("Waiting for node %s.", ", ".join(map(str, missing)))
            self._changed.clear()
            await self._changed.wait()
        self._serving = [self._joined[rank] for rank in self._ranks]
        self._changed.set()
        return [description for member in self._serving for description in member.descriptions]

    async def load_requests(self, own: LoadRequest) -> list[LoadRequest]:
        """Node 0's request as each node must have it. Waits until all have the weights."""
        offers = []
        for rank, member in enumerate(self._serving, 1):
            try:
                offers.append((await member.session.receive()).ready)
            except SessionEndedError as error:
                raise LaunchError(f"Node {rank} is lost. {error}") from None
        try:
            port = free_port(host := offers[0].master_host)
        except OSError:  # The other nodes reach this one through address translation.
            port = free_port(host := own_host_toward(self._serving[0].host))
        requests = [deepcopy(own) for _ in range(1 + len(offers))]
        requests[0].rendezvous = f"tcp://{host_and_port(host, port)}"
        requests[0].interface = interface_of(host)
        for request, offer in zip(requests[1:], offers, strict=True):
            request.rendezvous = f"tcp://{host_and_port(offer.master_host, port)}"
            request.interface = offer.interface
            request.model_folder, request.mirror_socket = offer.model_folder, offer.mirror_socket
        return requests

    async def wait_for_end(self) -> str:
        """Waits until a node of the running group is lost, and says how."""

        async def loss(rank: int, member: Member) -> str:
            return f"Node {rank} is lost. {await member.session.wait_for_end()}"

        while not self._serving:
            self._changed.clear()
            await self._changed.wait()
        return await first_of(*(loss(rank, member) for rank, member in enumerate(self._serving, 1)))

    def end_sessions(self) -> None:
        """The nodes replace their shards, and join again."""
        for member in self._serving:
            member.session.end("Node 0 has ended this group of shards.")
        self._serving = []

    async def Ping(self, request: object, context: object) -> PingNodeReply:
        return PingNodeReply()

    async def Join(self, requests: object, context: Any) -> None:  # type: ignore[override]
        session = Session(context)
        with contextlib.suppress(SessionEndedError):
            await first_of(session.run(), self._admit(session, host_of_peer(context.peer())))

    def _member(self, rank: int) -> Member | None:
        member = self._joined.get(rank)
        return member if member and not member.session.cause else None

    def _store_exit(self, target: str) -> tuple[Path, Session] | None:
        member = next((self._member(rank) for rank in self._ranks if target == f"store-{rank}"), None)
        return (self._store_socket, member.session) if member else None

    async def _admit(self, session: Session, host: str) -> None:
        request = (await session.receive()).join
        rank = request.rank
        refusal = disagreement(self._view, request.view, rank) or await self._unless_vacant(rank)
        session.send(NodeMessage(reply=JoinReply(refusal=refusal or "")))
        async with new_channel(host, request.port, self._identity) as channel:
            if refusal:
                logger.warning("Node %s at %s is refused: %s", rank, host, refusal)
            else:
                logger.info("Node %s has joined from %s.", rank, host)
                self._joined[rank] = Member(session, channel, host, list(request.shards))
                self._changed.set()
            await asyncio.Future()  # The call must last until the node has read its last message.

    async def _unless_vacant(self, rank: int) -> str | None:
        """A node may return before its old link is known to be dead."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SILENCE_SECONDS + 2):
                while holder := self._member(rank):
                    await holder.session.wait_for_end()
        if holder := self._member(rank):
            return f"the node at {holder.host} has that --node-rank. Give each node its own."
        return None
