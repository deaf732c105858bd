"""Starts the shards, the store and the router, and stops them all when one ends or a signal comes."""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from graft_launcher.errors import LaunchError
from graft_launcher.flags import Flags
from graft_launcher.logs import announce
from graft_launcher.overrides import ModelOverrides
from graft_launcher.plan import ServingPlan, make_plan
from graft_launcher.processes import Child, Children, private_folder
from graft_launcher.router import (
    find_router,
    last_words,
    listening_address,
    router_arguments,
    router_environment,
)
from graft_launcher.shards import ShardGroup, shard_command
from graft_launcher.sizes import host_memory_bytes
from graft_launcher.store.hub_access import hub_cache_folder, server_token
from graft_launcher.store.model import ModelFiles, ModelName, open_model
from graft_launcher.store.settings import StoreSettings
from graft_launcher.summary import summary_lines
from graft_proto import shard_pb2

Result = TypeVar("Result")
logger = logging.getLogger(__name__)

# The router gives up on its requests after 90 s.
DRAIN_SECONDS = 95
CAUSE_SECONDS = 0.5


def run_server(flags: Flags, name: ModelName, shard_count: int) -> None:
    """Serve until a signal comes. Raises LaunchError if the server cannot start, or a process dies."""
    with private_folder() as folder:
        asyncio.run(Supervisor(flags, name, shard_count, folder).run())


class Supervisor:
    def __init__(self, flags: Flags, name: ModelName, shard_count: int, folder: Path) -> None:
        self._flags = flags
        self._name = name
        self._overrides = ModelOverrides.read(flags, os.environ)
        self._router_program = find_router()
        self._folder = folder
        self._shard_sockets = [folder / f"shard-{rank}" for rank in range(shard_count)]
        self._store_socket = folder / "store"
        self._tokenizer_folder = folder / "tokenizer"
        self._children = Children()
        self._stop_requested = asyncio.Event()

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        starting = asyncio.create_task(self._start())
        stopping = asyncio.create_task(self._stop_requested.wait())
        ending = asyncio.create_task(self._children.next_to_end())
        try:
            await asyncio.wait([starting, stopping, ending], return_when=asyncio.FIRST_COMPLETED)
            if ending.done():
                # A router that refuses to start says why as it exits, and that is the better message.
                await asyncio.wait([starting], timeout=CAUSE_SECONDS)
            router = starting.result() if starting.done() else None
            await asyncio.wait([stopping, ending], return_when=asyncio.FIRST_COMPLETED)
            if not stopping.done():
                raise LaunchError(await self._cause(ending.result(), router))
            if router:
                await self._drain(router)
        finally:
            starting.cancel()
            await self._children.stop()

    async def _cause(self, ended: Child, router: Child | None) -> str:
        if ended is router:
            # It exits when it loses a shard, and may be reaped before that shard is.
            try:
                ended = await asyncio.wait_for(self._children.next_to_end(), CAUSE_SECONDS)
            except TimeoutError:
                return await last_words(ended)
        return await ended.ending()

    def _on_signal(self) -> None:
        if self._stop_requested.is_set():
            self._children.kill()
        self._stop_requested.set()

    async def _drain(self, router: Child) -> None:
        logger.info("Stopping once the running requests have finished. A second signal stops at once.")
        router.send(signal.SIGTERM)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(router.process.wait(), DRAIN_SECONDS)

    async def _start(self) -> Child:
        flags = self._flags
        # The shards go first, since their imports take longer than all else before Describe.
        for rank, socket in enumerate(self._shard_sockets):
            command = shard_command(socket, rank, flags.json_output)
            await self._children.start(f"Shard {rank}", command)
        logger.info("Starting %s", self._name.id)
        hub_cache = hub_cache_folder(flags.huggingface_hub_cache)
        store = StoreSettings.from_flags(flags, self._store_socket, hub_cache)
        secrets = {"PREDIBASE_API_TOKEN": flags.predibase_api_token} if flags.predibase_api_token else {}
        await self._children.start("The store", store.command(), secrets)
        token = server_token()
        model = await _in_background(
            lambda: open_model(self._name, hub_cache, token, flags.trust_remote_code)
        )
        async with ShardGroup(self._shard_sockets) as shards:
            plan, summary = await self._load(shards, model)
        while not self._store_socket.exists():
            await asyncio.sleep(0.02)

        arguments = router_arguments(
            flags, plan, model, self._shard_sockets, self._store_socket, self._tokenizer_folder
        )
        environment = router_environment(flags, token)
        router = await self._children.start(
            "The router", [self._router_program, *arguments], environment, reports=True
        )
        address = await listening_address(router)
        for line in summary:
            logger.info("%s", line)
        announce(f"Graft is ready at http://{address}", flags.json_output)
        return router

    async def _load(self, shards: ShardGroup, model: ModelFiles) -> tuple[ServingPlan, list[str]]:
        flags = self._flags
        descriptions = await shards.describe(self._overrides.apply(model.folder, self._folder / "described"))
        plan = make_plan(flags, descriptions, host_memory_bytes())
        self._tokenizer_folder.mkdir()
        await shards.export_tokenizer(
            shard_pb2.ExportTokenizerRequest(
                model_folder=str(model.folder),
                output_folder=str(self._tokenizer_folder),
                tokenizer_config_path=str(flags.tokenizer_config_path)
                if flags.tokenizer_config_path
                else None,
                trust_remote_code=flags.trust_remote_code,
            )
        )
        if self._overrides.weights_folder is None:
            await _in_background(model.fetch_weights)
        shard_plan = shard_pb2.Plan(
            model_id=model.id,
            revision=model.commit or "",
            dtype=plan.dtype,
            kernels=flags.kernels,
            head_bounds=plan.head_bounds,
            kv_blocks=plan.kv_blocks,
            max_step_tokens=plan.limits.step,
            max_total_tokens=plan.limits.total,
            watermark_gamma=flags.watermark_gamma,
            watermark_delta=flags.watermark_delta,
        )
        model_folder = self._overrides.apply(model.folder, self._folder / "loaded")
        await shards.load(shard_plan, model_folder, self._folder / "rendezvous")
        states = await shards.warm_up()
        for notice in dict.fromkeys(
            [*plan.notices, *(notice for state in states for notice in state.notices)]
        ):
            logger.warning("%s", notice)
        return plan, summary_lines(model, descriptions[0], plan, states)


async def _in_background(work: Callable[[], Result]) -> Result:
    """Unlike `asyncio.to_thread`, this lets the launcher exit in the middle of a download."""
    future: concurrent.futures.Future[Result] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
