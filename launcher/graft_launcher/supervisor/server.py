"""Starts the shards, the store and the router, restarts those that fail, and stops all at a signal."""

import asyncio
import contextlib
import logging
import signal
import time

from graft_common.errors import LaunchError
from graft_common.logs import announce
from graft_launcher.cluster.follower import Follower
from graft_launcher.config.all_flags import Flags
from graft_launcher.config.store import store_settings
from graft_launcher.planning.summary import address_lines
from graft_launcher.processes.children import Children
from graft_launcher.processes.local_shards import LocalShards
from graft_launcher.processes.private_folder import PrivateFolder, private_folder
from graft_launcher.processes.router import Router
from graft_launcher.processes.waiting import first_of, in_background
from graft_launcher.supervisor.crash_loop import CrashLoop
from graft_launcher.supervisor.router_command import router_arguments, router_environment
from graft_launcher.supervisor.shards import ShardSupervisor
from graft_launcher.supervisor.store import StoreSupervisor
from graft_store.models.name import ModelName
from graft_store.models.sources import ModelFiles, open_model
from graft_store.sources.hub_access import hub_cache_folder, server_token

logger = logging.getLogger(__package__)

# The router gives up on its requests after 90 s.
DRAIN_SECONDS = 95
# The router may notice that a shard is gone just before the launcher learns how it ended.
CAUSE_SECONDS = 0.3


def run_server(flags: Flags, name: ModelName, shard_count: int) -> None:
    """Serve until a signal comes. Raises LaunchError if the server cannot start, or keeps crashing."""
    with private_folder() as folder:
        asyncio.run(Supervisor(flags, name, shard_count, folder).run())


class Supervisor:
    def __init__(self, flags: Flags, name: ModelName, shard_count: int, folder: PrivateFolder) -> None:
        self._flags = flags
        self._name = name
        self._children = Children(flags.telemetry.json_output)
        self._router = Router(self._children)
        self._hub_cache = hub_cache_folder(flags.model.huggingface_hub_cache)
        self._store_socket = folder.path / "store"
        self._image_folder = folder.path / "images"
        self._local = LocalShards(flags.model, flags.telemetry, shard_count, folder, self._children)
        self._shards = ShardSupervisor(flags, self._local, folder, self._store_socket)
        # On any node but the first, this leads to node 0's store.
        upstream = folder.path / "upstream" if flags.nodes.node_rank else None
        self._follower = upstream and Follower(flags.nodes, self._local, self._store_socket, upstream)
        settings = store_settings(
            flags.adapters,
            flags.images,
            flags.telemetry,
            flags.model.huggingface_hub_cache,
            self._store_socket,
            upstream,
        )
        token = flags.adapters.predibase_api_token
        secrets = {"PREDIBASE_API_TOKEN": token} if token else {}
        self._store = StoreSupervisor(settings, secrets, folder, self._children)
        self._stop_requested = asyncio.Event()

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        try:
            # The shards go first, since their imports take longer than all else before Describe.
            await self._local.start()
            work = self._follow(self._follower) if self._follower else self._keep_serving()
            await first_of(self._stop_at_signal(), work, self._store.supervise())
        finally:
            await self._children.stop()
            await self._shards.close()

    def _on_signal(self) -> None:
        if self._stop_requested.is_set():
            self._children.kill()
        self._stop_requested.set()

    async def _stop_at_signal(self) -> None:
        await self._stop_requested.wait()
        if self._router.address:
            logger.info("Stopping once the running requests have finished. A second signal stops at once.")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._router.drain(), DRAIN_SECONDS)

    async def _follow(self, follower: Follower) -> None:
        await follower.follow(await self._open_model())

    async def _keep_serving(self) -> None:
        started = time.monotonic()
        await self._shards.unless_one_exits(self._start())
        # A model that took long to load gets as long again, and more.
        restart_timeout = max(self._flags.server.recovery_timeout_s, 3 * (time.monotonic() - started))
        crash_loop = CrashLoop()
        while True:
            crash_loop.note_started()
            await self._local.keep_spares()
            cause: str | None = await first_of(self._shards.wait_for_end(), self._router_failure(crash_loop))
            while cause:
                # A new router could not know what the old one had left on the shards.
                await self._shards.kill()
                await self._back_off(
                    crash_loop, cause, "the shards" if self._router.is_running else "it and the shards"
                )
                cause = await self._try_restart(restart_timeout, crash_loop)

    async def _router_failure(self, crash_loop: CrashLoop) -> str:
        failure = await self._router.next_failure(self._shards.epoch, crash_loop.note_progress)
        await asyncio.sleep(CAUSE_SECONDS)
        return failure

    async def _back_off(self, crash_loop: CrashLoop, cause: str, what: str) -> None:
        if self._stop_requested.is_set() and not self._router.is_running:
            await asyncio.Future()  # The drain is over, and is about to cancel this.
        seconds = crash_loop.backoff_after(cause)
        logger.warning("%s Restarting %s.", cause, what)
        await asyncio.sleep(seconds)

    async def _try_restart(self, seconds: float, crash_loop: CrashLoop) -> str | None:
        """Returns why it failed, if it did."""
        try:
            await self._shards.restart()
            async with asyncio.timeout(seconds):
                await self._shards.reload()
                if not self._router.is_running:
                    await self._router.restart()
                    # Its requests died with it, so whatever ended it is not tried again.
                    crash_loop.note_progress()
        except LaunchError as error:
            return str(error)
        except TimeoutError:
            return f"The shards did not start within {seconds:.0f} s."
        except OSError as error:
            return f"A process could not be started: {error}."
        logger.info("Serving again.")
        return None

    async def _open_model(self) -> ModelFiles:
        logger.info("Starting %s", self._name.id)
        with_code = self._flags.model.execution.trust_remote_code
        return await in_background(lambda: open_model(self._name, self._hub_cache, server_token(), with_code))

    async def _start(self) -> None:
        flags, token, model = self._flags, server_token(), await self._open_model()
        plan, summary = await self._shards.load(model)
        await self._store.has_answered.wait()
        shards = self._shards
        arguments = router_arguments(
            flags,
            plan,
            model,
            shards.sockets,
            self._store_socket,
            shards.tokenizer_folder,
            self._image_folder,
        )
        await self._router.start(arguments, router_environment(flags, token), flags.server.port)
        assert self._router.address
        summary += address_lines(flags.server, flags.adapters, flags.telemetry, self._router.address)
        for line in summary:
            logger.info("%s", line)
        announce(f"Graft is ready at http://{self._router.address}", flags.telemetry.json_output)
