"""This node's shard processes, and the model's files as they see them."""

import asyncio
import contextlib
import os
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

from graft_common.sizes import GIB, host_memory_bytes
from graft_launcher.config.flags.model import ModelFlags
from graft_launcher.config.flags.nodes import NodeFlags
from graft_launcher.config.flags.telemetry import TelemetryFlags
from graft_launcher.config.overrides import ModelOverrides
from graft_launcher.planning.node_view import View, own_view
from graft_launcher.processes.children import Child, Children
from graft_launcher.processes.private_folder import PrivateFolder
from graft_launcher.processes.shards import ShardGroup, shard_command
from graft_launcher.processes.waiting import first_of, in_background, unless
from graft_proto.shard_pb2 import DescribeRequest, Description
from graft_store.models.sources import ModelFiles

Result = TypeVar("Result")

# With less for each shard, the memory is worth more than a quick restart.
MEMORY_FOR_A_SPARE = 4 * GIB


class LocalShards:
    def __init__(
        self,
        flags: ModelFlags,
        telemetry: TelemetryFlags,
        count: int,
        folder: PrivateFolder,
        children: Children,
    ) -> None:
        self.sockets = [folder.path / f"shard-{rank}" for rank in range(count)]
        self._flags, self._execution = flags, flags.execution
        self._telemetry = telemetry
        self._overrides = ModelOverrides.read(flags, os.environ)
        self._folder = folder
        self._children = children
        self._running: list[Child] = []
        self._spares: dict[int, Child] = {}
        self._described_folder: Path | None = None
        self._fetched_folder: asyncio.Task[Path] | None = None

    async def start(self) -> None:
        self._folder.restore()
        self._running = []
        for rank in range(len(self.sockets)):
            spare = self._spares.pop(rank, None)
            shard = spare if spare and spare.process.returncode is None else await self._spawn(rank)
            assert shard.process.stdin
            shard.process.stdin.write(b"\n")
            self._running.append(shard)

    async def keep_spares(self) -> None:
        """Starts the processes that the next `start` will use. Their imports are most of a restart."""
        has_room = host_memory_bytes() >= len(self.sockets) * MEMORY_FOR_A_SPARE
        if not (self._flags.spare_shards == "true" if self._flags.spare_shards else has_room):
            return
        for rank in set(range(len(self.sockets))) - set(self._spares):
            # Without one, the restart only takes longer.
            with contextlib.suppress(OSError):
                self._spares[rank] = await self._spawn(rank)

    async def _spawn(self, rank: int) -> Child:
        command = shard_command(self.sockets[rank], rank, self._flags, self._telemetry)
        return await self._children.start(f"Shard {rank}", command)

    async def wait_for_end(self) -> str:
        """Wait for any shard to end, and say how it did."""
        return await first_of(*(shard.wait_for_end() for shard in self._running))

    async def unless_one_exits(self, work: Coroutine[Any, Any, Result]) -> Result:
        return await unless(self.wait_for_end(), work)

    async def kill(self) -> None:
        for shard in self._running:
            await shard.kill()

    async def describe(self, model: ModelFiles) -> list[Description]:
        request = DescribeRequest(
            model_folder=str(self._described(model)),
            quantize=self._execution.quantize or "",
            model_impl=self._execution.model_impl,
            trust_remote_code=self._execution.trust_remote_code,
        )
        async with ShardGroup(self.sockets) as shards:
            return await shards.describe(request)

    async def fetch_weights(self, model: ModelFiles) -> Path:
        """Returns the folder to load. A download goes on for the next caller if this one gives up."""

        def fetch() -> Path:
            if self._overrides.weights_folder is None:
                model.fetch_weights()
            return self._overridden(model, "loaded")

        self._fetched_folder = self._fetched_folder or asyncio.create_task(in_background(fetch))
        return await asyncio.shield(self._fetched_folder)

    async def view(self, nodes: NodeFlags, model: ModelFiles, description: Description) -> View:
        commit = None if self._overrides.weights_folder else model.commit
        folder = self._described(model) if commit else await self.fetch_weights(model)
        return await in_background(
            lambda: own_view(self._execution, nodes, len(self.sockets), description, folder, commit)
        )

    def _described(self, model: ModelFiles) -> Path:
        if self._described_folder is None:
            self._described_folder = self._overridden(model, "described")
        return self._described_folder

    def _overridden(self, model: ModelFiles, name: str) -> Path:
        folder = self._overrides.apply(model.folder, self._folder.path / name)
        if folder != model.folder:
            self._folder.keep(folder)
        return folder
