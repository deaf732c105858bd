"""The shards' processes: their first start, which makes the plan, and each restart under it."""

import logging
import os
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

from graft_launcher.errors import LaunchError
from graft_launcher.flags import Flags
from graft_launcher.overrides import ModelOverrides
from graft_launcher.plan import ServingPlan, make_plan
from graft_launcher.processes import Child, Children
from graft_launcher.shards import ShardGroup, shard_command
from graft_launcher.sizes import host_memory_bytes
from graft_launcher.store.model import ModelFiles
from graft_launcher.summary import summary_lines
from graft_launcher.waiting import first_of, in_background
from graft_proto import shard_pb2

Result = TypeVar("Result")
logger = logging.getLogger(__name__)


class ShardLives:
    def __init__(self, flags: Flags, count: int, folder: Path, children: Children) -> None:
        self.sockets = [folder / f"shard-{rank}" for rank in range(count)]
        self.tokenizer_folder = folder / "tokenizer"
        self.epoch = 0
        self._flags = flags
        self._overrides = ModelOverrides.read(flags, os.environ)
        self._folder = folder
        self._children = children
        self._running: list[Child] = []

    async def start(self) -> None:
        device, json_output = self._flags.device, self._flags.json_output
        self._running = [
            await self._children.start(f"Shard {rank}", shard_command(socket, rank, device, json_output))
            for rank, socket in enumerate(self.sockets)
        ]

    async def ending(self) -> str:
        """Wait for any shard to end, and say how it did."""
        return await first_of(*(shard.ending() for shard in self._running))

    async def unless_one_ends(self, work: Coroutine[Any, Any, Result]) -> Result:
        async def failure() -> Result:
            raise LaunchError(await self.ending())

        return await first_of(work, failure())

    async def describe(self, model: ModelFiles) -> list[shard_pb2.Description]:
        async with ShardGroup(self.sockets) as shards:
            return await shards.describe(self._overrides.apply(model.folder, self._folder / "described"))

    async def load(self, model: ModelFiles) -> tuple[ServingPlan, list[str]]:
        """Returns the plan, and its summary for the operator."""
        flags = self._flags
        descriptions = await self.describe(model)
        plan = make_plan(flags, descriptions, host_memory_bytes())
        await self._export_tokenizer(model)
        if self._overrides.weights_folder is None:
            await in_background(model.fetch_weights)
        self._model_folder = self._overrides.apply(model.folder, self._folder / "loaded")
        self._plan = shard_pb2.Plan(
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
            moe_kernel=flags.moe_kernel,
            graph_rows=0 if flags.eager else flags.compile_max_batch_size,
            graph_rank=flags.compile_max_rank,
        )
        if plan.kv_blocks and (descriptions[0].device_type == "cuda" or flags.kernels == "triton"):
            plan, states = await self._load_and_measure(descriptions)
        else:
            states = await self._load_and_warm_up()
        # A restart must not fall back to other kernels, or try again those that failed.
        self._plan.kv_blocks, self._plan.kernels = plan.kv_blocks, states[0].plan.kernels
        for notice in dict.fromkeys(
            [*plan.notices, *(notice for state in states for notice in state.notices)]
        ):
            logger.warning("%s", notice)
        return plan, summary_lines(model, descriptions[0], plan, states)

    async def kill(self) -> None:
        """The whole group goes, since its collectives cannot outlive one rank."""
        for shard in self._running:
            await shard.kill()

    async def restart(self) -> None:
        self.epoch += 1
        await self.start()
        await self.unless_one_ends(self._load_and_warm_up())

    async def _export_tokenizer(self, model: ModelFiles) -> None:
        override = self._flags.tokenizer_config_path
        request = shard_pb2.ExportTokenizerRequest(
            model_folder=str(model.folder),
            output_folder=str(self.tokenizer_folder),
            tokenizer_config_path=str(override) if override else None,
            trust_remote_code=self._flags.trust_remote_code,
        )
        async with ShardGroup(self.sockets) as shards:
            await shards.export_tokenizer(request)

    async def _load_and_measure(
        self, descriptions: list[shard_pb2.Description]
    ) -> tuple[ServingPlan, list[shard_pb2.ShardState]]:
        """Loads with one KV block, and gives the pool what the largest step leaves."""
        self._plan.kv_blocks = 1
        async with ShardGroup(self.sockets) as shards:
            await shards.load(self._load_request())
            pairs = zip(descriptions, await shards.measure(), strict=True)
            peak = max(before.free_memory_bytes - after.free_memory_bytes for before, after in pairs)
            plan = make_plan(self._flags, descriptions, host_memory_bytes(), peak)
            return plan, await shards.warm_up(plan.kv_blocks)

    async def _load_and_warm_up(self) -> list[shard_pb2.ShardState]:
        async with ShardGroup(self.sockets) as shards:
            await shards.load(self._load_request())
            return await shards.warm_up()

    def _load_request(self) -> shard_pb2.LoadRequest:
        return shard_pb2.LoadRequest(
            plan=self._plan,
            model_folder=str(self._model_folder),
            rendezvous=f"file://{self._folder}/rendezvous-{self.epoch}",
            epoch=self.epoch,
            tokenizer_folder=str(self.tokenizer_folder),
        )
