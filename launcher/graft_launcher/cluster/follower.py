"""Any node but the first. It offers fresh shards to node 0, again and again."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from socket import SOCK_STREAM

from graft_common.errors import LaunchError
from graft_launcher.cluster.addresses import interface_of, own_host_toward
from graft_launcher.cluster.certificates import Identity, derive_identity
from graft_launcher.cluster.session import Session, SessionEndedError
from graft_launcher.cluster.transport import KEEPALIVE, WrongSecretError, new_channel, new_server, ping
from graft_launcher.cluster.tunnel import Peer, TunnelService, open_entrance
from graft_launcher.config.flags.nodes import NodeFlags
from graft_launcher.planning.node_view import View
from graft_launcher.processes.local_shards import LocalShards
from graft_launcher.processes.waiting import first_of, in_background
from graft_proto.node_pb2 import JoinRequest, NodeMessage, NodeReady
from graft_proto.node_pb2_grpc import ClusterStub, add_TunnelServicer_to_server
from graft_proto.shard_pb2 import Description
from graft_store.models.sources import ModelFiles

logger = logging.getLogger(__name__)

REDIAL_SECONDS = 0.25
SOCKET_CHECK_SECONDS = 2
# How long node 0 gets to learn why a session ends.
FAREWELL_SECONDS = 1


class Follower:
    def __init__(
        self, flags: NodeFlags, shards: LocalShards, store_socket: Path, upstream_socket: Path
    ) -> None:
        assert flags.master_addr and flags.node_secret
        self._flags = flags
        self._master, self._secret = flags.master_addr, flags.node_secret
        self._shards = shards
        self._store_socket, self._upstream_socket = store_socket, upstream_socket
        self._leader: Peer | None = None

    async def follow(self, model: ModelFiles) -> None:
        """Ends only by an error: a refusal, or shards that cannot start."""
        await first_of(self._keep_upstream(), self._serve_epochs(model))

    async def _keep_upstream(self) -> None:
        """Opens the way to node 0's store, and again if the private folder has been removed."""
        socket, store = self._upstream_socket, f"store-{self._flags.node_rank}"
        while True:
            if socket.parent.exists():
                with contextlib.closing(await open_entrance(socket, store, lambda: self._leader)):
                    while socket.exists():
                        await asyncio.sleep(SOCKET_CHECK_SECONDS)
            await asyncio.sleep(REDIAL_SECONDS)

    async def _serve_epochs(self, model: ModelFiles) -> None:
        shards, identity = self._shards, await in_background(lambda: derive_identity(self._secret))
        while True:
            descriptions = await shards.unless_one_exits(shards.describe(model))
            view = await shards.view(self._flags, model, descriptions[0])
            cause = await self._serve_one_epoch(identity, model, view, descriptions)
            logger.warning("%s Restarting this node's shards.", cause)
            await shards.kill()
            await shards.start()

    async def _serve_one_epoch(
        self, identity: Identity, model: ModelFiles, view: View, descriptions: list[Description]
    ) -> str:
        master_host, own_host = await self._reach_master(identity)
        rank, cause = self._flags.node_rank, "Its launcher has stopped."
        async with self._connect(master_host, own_host, identity) as (session, port):
            try:
                session.send(
                    NodeMessage(join=JoinRequest(rank=rank, view=view, port=port, shards=descriptions))
                )
                if refusal := (await session.receive()).reply.refusal:
                    raise LaunchError(f"Node {rank} is refused: {refusal}")
                logger.info("Joined node 0 at %s.", master_host)
                offer = self._offer(session, model, master_host, own_host)
                cause = await first_of(self._shards.wait_for_end(), session.wait_for_end(), offer)
            except SessionEndedError as error:
                cause = str(error)
            except LaunchError as error:
                cause = str(error)
                raise
            finally:
                session.end(cause)
        return cause

    @contextlib.asynccontextmanager
    async def _connect(
        self, master_host: str, own_host: str, identity: Identity
    ) -> AsyncIterator[tuple[Session, int]]:
        """A session with node 0, and the port at which node 0 reaches this node's shards."""
        async with new_channel(master_host, self._flags.master_port, identity, KEEPALIVE) as channel:
            session = Session(ClusterStub(channel).Join())
            self._leader = Peer(session, channel)
            exits = {f"shard-{n}": (socket, session) for n, socket in enumerate(self._shards.sockets)}
            server, port = new_server(own_host, 0, identity)
            add_TunnelServicer_to_server(TunnelService(exits.get), server)
            running = asyncio.create_task(session.run())
            try:
                await server.start()
                yield session, port
            finally:
                await asyncio.wait([running], timeout=FAREWELL_SECONDS)
                running.cancel()
                await server.stop(None)

    async def _offer(self, session: Session, model: ModelFiles, master_host: str, own_host: str) -> str:
        ready = NodeReady(
            model_folder=str(await self._shards.fetch_weights(model)),
            mirror_socket=str(self._store_socket),
            interface=interface_of(own_host),
            master_host=master_host,
        )
        session.send(NodeMessage(ready=ready))
        await self._shards.keep_spares()
        return await session.wait_for_end()

    async def _reach_master(self, identity: Identity) -> tuple[str, str]:
        """Returns node 0's IP address, and this node's on the way there."""
        address, reported = f"{self._master} port {self._flags.master_port}", False
        while True:
            try:
                host = await self._answering_host(identity)
                return host, own_host_toward(host)
            except WrongSecretError:
                raise LaunchError(
                    f"Node 0 at {address} has another --node-secret. Give all the same."
                ) from None
            except (OSError, UnicodeError) as error:
                if not reported:
                    logger.info("Waiting for node 0 at %s (%s).", address, error)
                reported = True
            await asyncio.sleep(REDIAL_SECONDS)

    async def _answering_host(self, identity: Identity) -> str:
        """The name is resolved here, since gRPC does not tell which address it chose."""
        port = self._flags.master_port
        found = await asyncio.get_running_loop().getaddrinfo(self._master, port, type=SOCK_STREAM)
        *others, last = (str(each[4][0]) for each in found)
        for host in others:
            with contextlib.suppress(ConnectionError):
                await ping(host, port, identity)
                return host
        await ping(last, port, identity)
        return last
