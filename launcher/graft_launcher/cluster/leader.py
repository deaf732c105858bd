"""Node 0's side: it admits the other nodes, and reaches their shards through sockets of its own."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from google.protobuf.json_format import ParseDict

from graft_common.errors import LaunchError
from graft_launcher.cluster.addresses import free_port, interface_of, tcp_url
from graft_launcher.cluster.gate import Connection, open_gate
from graft_launcher.cluster.session import (
    HEARTBEAT_TIMEOUT_SECONDS,
    Session,
    SessionEndedError,
    open_entrance,
)
from graft_launcher.config.flags.nodes import NodeFlags
from graft_launcher.config.network import is_ip_address
from graft_launcher.planning.node_view import View, disagreement
from graft_launcher.processes.waiting import first_of
from graft_proto.shard_pb2 import Description, LoadRequest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Member:
    session: Session
    descriptions: list[Description]


class Leader:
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
        self._joined: dict[int, Member] = {}
        # Those whose shards are part of the group that runs now.
        self._serving: list[Member] = []
        self._changed = asyncio.Event()

    async def listen(self, view: View) -> None:
        flags, self._view = self._flags, view
        assert flags.master_addr and flags.node_secret
        # A name may stand for the loopback interface here, or for a service in front of this node.
        host = flags.master_addr if is_ip_address(flags.master_addr) else None
        targets = {"join": self._admit} | {f"store-{n}": partial(self._serve_store, n) for n in self._ranks}
        try:
            self._servers = [await open_gate(host, flags.master_port, flags.node_secret, targets)]
        except OSError as error:
            raise LaunchError(
                f"Cannot listen for nodes on {flags.master_addr} port {flags.master_port}: {error.strerror}. "
                "On node 0, --master-addr must be its own, and --master-port free."
            ) from None

    async def wait_for_nodes(self) -> list[Description]:
        """Waits for every node, however long. Returns their shards' descriptions, in order."""
        for (rank, target), socket in self._entrances.items():
            if not socket.exists():  # At first, and after the private folder has been restored.
                self._servers.append(await open_entrance(socket, target, partial(self._session, rank)))
        while missing := [rank for rank in self._ranks if not self._session(rank)]:
            logger.info("Waiting for node %s.", ", ".join(map(str, missing)))
            self._changed.clear()
            await self._changed.wait()
        self._serving = [self._joined[rank] for rank in self._ranks]
        self._changed.set()
        return [description for member in self._serving for description in member.descriptions]

    async def load_requests(self, own: LoadRequest) -> list[LoadRequest]:
        """Node 0's request as each node must have it. Waits until all have the weights."""
        host = self._serving[0].session.own_host
        port = free_port(host)
        overrides = [{"rendezvous": tcp_url(host, port), "interface": interface_of(host)}]
        for rank, member in enumerate(self._serving, 1):
            try:
                override = await member.session.receive()
            except SessionEndedError as error:
                raise LaunchError(f"Node {rank} is lost. {error}") from None
            overrides.append({"rendezvous": tcp_url(override.pop("master_host"), port), **override})
        requests = [LoadRequest() for _ in overrides]
        for request, override in zip(requests, overrides, strict=True):
            request.CopyFrom(own)
            ParseDict(override, request)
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

    def _session(self, rank: int) -> Session | None:
        member = self._joined.get(rank)
        return member.session if member and not member.session.cause else None

    async def _serve_store(self, rank: int, far: Connection) -> None:
        if session := self._session(rank):
            await session.relay(far, Connection(*await asyncio.open_unix_connection(self._store_socket)))

    async def _admit(self, connection: Connection) -> None:
        session = Session(connection, self._flags.node_secret or "")
        request = await session.receive()
        rank = request["rank"]
        refusal = disagreement(self._view, request["view"], rank) or await self._unless_vacant(rank)
        session.send(refusal=refusal)
        if refusal:
            logger.warning("Node %s at %s is refused: %s", rank, session.peer_host, refusal)
        else:
            logger.info("Node %s has joined from %s.", rank, session.peer_host)
            session.peer_port = request["port"]
            self._joined[rank] = Member(session, [ParseDict(it, Description()) for it in request["shards"]])
            self._changed.set()
        await session.wait_for_end()

    async def _unless_vacant(self, rank: int) -> str | None:
        """A node may return before its old link is known to be dead."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_TIMEOUT_SECONDS + 2):
                while holder := self._session(rank):
                    await holder.wait_for_end()
        if holder := self._session(rank):
            return f"the node at {holder.peer_host} has that --node-rank. Give each node its own."
        return None
