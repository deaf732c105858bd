"""Any node but the first. It offers fresh shards to node 0, again and again."""

import asyncio
import contextlib
import logging
from pathlib import Path

from google.protobuf.json_format import MessageToDict

from graft_common.errors import LaunchError
from graft_launcher.cluster.addresses import interface_of
from graft_launcher.cluster.gate import LINK_FAILURES, Connection, WrongSecretError, dial, open_gate
from graft_launcher.cluster.session import Session, SessionEndedError, exit_to, open_entrance
from graft_launcher.config.flags.nodes import NodeFlags
from graft_launcher.planning.node_view import View
from graft_launcher.processes.local_shards import LocalShards
from graft_launcher.processes.waiting import first_of
from graft_proto.shard_pb2 import Description
from graft_store.models.sources import ModelFiles

logger = logging.getLogger(__name__)

REDIAL_SECONDS = 0.25
SOCKET_CHECK_SECONDS = 2


class Follower:
    def __init__(
        self, flags: NodeFlags, shards: LocalShards, store_socket: Path, upstream_socket: Path
    ) -> None:
        assert flags.master_addr and flags.node_secret
        self._flags = flags
        self._master, self._secret = flags.master_addr, flags.node_secret
        self._shards = shards
        self._store_socket, self._upstream_socket = store_socket, upstream_socket
        self._session: Session | None = None

    async def follow(self, model: ModelFiles) -> None:
        """Ends only by an error: a refusal, or shards that cannot start."""
        await first_of(self._keep_upstream(), self._serve_epochs(model))

    async def _keep_upstream(self) -> None:
        """Opens the way to node 0's store, and again if the private folder has been removed."""
        socket, store = self._upstream_socket, f"store-{self._flags.node_rank}"
        while True:
            if socket.parent.exists():
                with contextlib.closing(await open_entrance(socket, store, lambda: self._session)):
                    while socket.exists():
                        await asyncio.sleep(SOCKET_CHECK_SECONDS)
            await asyncio.sleep(REDIAL_SECONDS)

    async def _serve_epochs(self, model: ModelFiles) -> None:
        shards = self._shards
        while True:
            descriptions = await shards.unless_one_exits(shards.describe(model))
            view = await shards.view(self._flags, model, descriptions[0])
            cause = await self._serve_one_epoch(model, view, descriptions)
            logger.warning("%s Restarting this node's shards.", cause)
            await shards.kill()
            await shards.start()

    async def _serve_one_epoch(self, model: ModelFiles, view: View, descriptions: list[Description]) -> str:
        self._session = session = Session(await self._reach_master(), self._secret, self._flags.master_port)
        exits = {f"shard-{n}": exit_to(it, lambda: session) for n, it in enumerate(self._shards.sockets)}
        cause = "Its launcher has stopped."
        try:
            with contextlib.closing(await open_gate(session.own_host, 0, self._secret, exits)) as gate:
                port, shards = gate.sockets[0].getsockname()[1], list(map(MessageToDict, descriptions))
                session.send(rank=self._flags.node_rank, view=view, port=port, shards=shards)
                if refusal := (await session.receive())["refusal"]:
                    raise LaunchError(f"Node {self._flags.node_rank} is refused: {refusal}")
                logger.info("Joined node 0 at %s.", session.peer_host)
                cause = await first_of(
                    self._shards.wait_for_end(), session.wait_for_end(), self._offer(session, model)
                )
        except SessionEndedError as error:
            cause = str(error)
        except LaunchError as error:
            cause = str(error)
            raise
        finally:
            session.end(cause)
        return cause

    async def _offer(self, session: Session, model: ModelFiles) -> str:
        session.send(
            model_folder=str(await self._shards.fetch_weights(model)),
            mirror_socket=str(self._store_socket),
            interface=interface_of(session.own_host),
            master_host=session.peer_host,
        )
        return await session.wait_for_end()

    async def _reach_master(self) -> Connection:
        address, reported = f"{self._master} port {self._flags.master_port}", False
        while True:
            try:
                return await dial(self._master, self._flags.master_port, self._secret, "join")
            except WrongSecretError:
                raise LaunchError(
                    f"Node 0 at {address} has another --node-secret. Give all the same."
                ) from None
            except LINK_FAILURES as error:
                if not reported:
                    logger.info("Waiting for node 0 at %s (%s).", address, str(error) or "no answer")
                reported = True
            await asyncio.sleep(REDIAL_SECONDS)
