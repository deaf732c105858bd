"""The store's process: its first start, and a restart whenever it dies or freezes."""

import asyncio
import logging
from collections.abc import Mapping

import grpc

from graft_common.errors import LaunchError
from graft_launcher.processes.children import Children
from graft_launcher.processes.private_folder import PrivateFolder
from graft_launcher.processes.shards import EAGER_RECONNECT
from graft_launcher.processes.waiting import first_of
from graft_launcher.supervisor.crash_loop import BACKOFF_SECONDS
from graft_proto.store_pb2 import DescribeCacheRequest
from graft_proto.store_pb2_grpc import StoreStub
from graft_store.settings import StoreSettings

logger = logging.getLogger(__name__)

PING_SECONDS = 2
# Counted in pings, so that a pause of the whole machine is not taken for a frozen store.
MISSES_WHILE_SERVING = 5
MISSES_WHILE_STARTING = 60


class StoreSupervisor:
    def __init__(
        self, settings: StoreSettings, secrets: Mapping[str, str], folder: PrivateFolder, children: Children
    ) -> None:
        self.has_answered = asyncio.Event()
        self._settings = settings
        self._secrets = secrets
        self._folder = folder
        self._children = children
        self._failed_starts = 0

    async def supervise(self) -> None:
        """Only a first start can fail for good: much of the server serves without a store."""
        while True:
            cause = await self._run_once()
            if not self.has_answered.is_set():
                raise LaunchError(cause)
            logger.warning("%s Restarting it.", cause)
            await asyncio.sleep(BACKOFF_SECONDS[min(self._failed_starts, len(BACKOFF_SECONDS) - 1)])
            self._failed_starts += 1

    async def _run_once(self) -> str:
        try:
            self._folder.restore()
            store = await self._children.start("The store", self._settings.command(), self._secrets)
        except (LaunchError, OSError) as error:
            return f"The store cannot start. {error}"
        cause = await first_of(store.wait_for_end(), self._unreachable())
        await store.kill()
        return cause

    async def _unreachable(self) -> str:
        socket, misses, most_misses = self._settings.socket, 0, MISSES_WHILE_STARTING
        async with grpc.aio.insecure_channel(f"unix:{socket}", EAGER_RECONNECT) as channel:
            ping = StoreStub(channel).DescribeCache
            while misses < most_misses:
                try:
                    await ping(DescribeCacheRequest(), timeout=PING_SECONDS, wait_for_ready=True)
                except grpc.aio.AioRpcError as error:
                    misses += error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
                    continue
                misses, most_misses, self._failed_starts = 0, MISSES_WHILE_SERVING, 0
                self.has_answered.set()
                await asyncio.sleep(PING_SECONDS)
                if not socket.exists():
                    return f"The store's socket was removed from {socket.parent}."
        return f"The store has not answered for {most_misses * PING_SECONDS} s."
