"""The group of shards on all nodes: its first start, which makes the plan, and each restart under it."""

import logging
from collections.abc import Coroutine
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

from graft_common.sizes import host_memory_bytes
from graft_launcher.cluster.leader import Leader
from graft_launcher.config.all_flags import Flags
from graft_launcher.planning.plan import Profile, ServingPlan, make_plan, state_notices
from graft_launcher.planning.summary import summary_lines
from graft_launcher.processes.local_shards import LocalShards
from graft_launcher.processes.private_folder import PrivateFolder
from graft_launcher.processes.shards import ShardGroup
from graft_launcher.processes.waiting import first_of, unless
from graft_proto import shard_pb2
from graft_store.models.sources import ModelFiles

Result = TypeVar("Result")
logger = logging.getLogger(__name__)


class ShardSupervisor:
    def __init__(self, flags: Flags, local: LocalShards, folder: PrivateFolder, store_socket: Path) -> None:
        self._leader = (
            Leader(flags.nodes, len(local.sockets), folder.path, store_socket)
            if flags.nodes.nnodes > 1
            else None
        )
        self.sockets = local.sockets + (self._leader.sockets if self._leader else [])
        self.tokenizer_folder = folder.path / "tokenizer"
        self.epoch = 0
        self._flags = flags
        self._profiled_blocks = 0
        self._local = local
        self._folder = folder
        # For each rank, since nodes may have different processors.
        self._kernels = [flags.model.execution.kernels] * len(self.sockets)

    async def wait_for_end(self) -> str:
        """Wait for any shard to end or any node to be lost, and say how."""
        return await first_of(
            self._local.wait_for_end(), *([self._leader.wait_for_end()] if self._leader else [])
        )

    async def unless_one_exits(self, work: Coroutine[Any, Any, Result]) -> Result:
        return await unless(self.wait_for_end(), work)

    async def load(self, model: ModelFiles) -> tuple[ServingPlan, list[str]]:
        """Returns the plan, and its summary for the operator."""
        flags = self._flags
        descriptions = await self._local.describe(model)
        if self._leader:
            await self._leader.listen(await self._local.view(flags.nodes, model, descriptions[0]))
            descriptions += await self._leader.wait_for_nodes()
        plan = make_plan(flags.for_planning(), descriptions, host_memory_bytes())
        await self._export_tokenizer(model)
        self._model_folder = await self._local.fetch_weights(model)
        self._plan = shard_pb2.Plan(
            model_id=model.id,
            revision=model.commit or "",
            dtype=plan.dtype,
            head_bounds=plan.head_bounds,
            layer_bounds=plan.layer_bounds,
            kv_blocks=plan.kv_blocks,
            state_slots=plan.state_slots,
            text_only=plan.text_only,
            max_step_tokens=plan.limits.step,
            max_total_tokens=plan.limits.total,
            watermark_gamma=flags.server.watermark_gamma,
            watermark_delta=flags.server.watermark_delta,
            moe_kernel=flags.model.execution.moe_kernel,
            graph_rows=0 if flags.batching.graphs.eager else flags.batching.graphs.compile_max_batch_size,
            quantize=flags.model.execution.quantize or "",
            graph_rank=flags.batching.graphs.compile_max_rank,
            model_impl=flags.model.execution.model_impl,
            trust_remote_code=flags.model.execution.trust_remote_code,
        )
        if plan.kv_blocks and (
            descriptions[0].device_type == "cuda" or flags.model.execution.kernels == "triton"
        ):
            plan, states = await self._load_and_profile(descriptions)
        else:
            states = await self._load_and_warm_up()
        # A restart must not fall back to other kernels, or try again those that failed.
        self._kernels = [state.plan.kernels for state in states]
        notices = plan.notices + state_notices(flags.batching, states[0].plan.state_slots)
        for notice in dict.fromkeys(notices + [notice for state in states for notice in state.notices]):
            logger.warning("%s", notice)
        return plan, summary_lines(model, descriptions[0], plan, states)

    async def kill(self) -> None:
        """The whole group goes, since its collectives cannot outlive one rank."""
        if self._leader:
            self._leader.end_sessions()
        await self._local.kill()

    async def close(self) -> None:
        if self._leader:
            await self._leader.close()

    async def restart(self) -> None:
        """Returns once every node has new shards. A lost node may take any time over that."""
        self.epoch += 1
        await self._local.start()
        if self._leader:
            await self._local.unless_one_exits(self._leader.wait_for_nodes())

    async def reload(self) -> None:
        await self.unless_one_exits(self._load_and_warm_up())

    async def _export_tokenizer(self, model: ModelFiles) -> None:
        override, execution = self._flags.model.tokenizer_config_path, self._flags.model.execution
        request = shard_pb2.ExportTokenizerRequest(
            model_folder=str(model.folder),
            output_folder=str(self.tokenizer_folder),
            tokenizer_config_path=str(override) if override else None,
            trust_remote_code=execution.trust_remote_code,
            model_impl=execution.model_impl,
        )
        async with ShardGroup(self.sockets[:1]) as shards:
            await shards.export_tokenizer(request)
        self._folder.keep(self.tokenizer_folder)

    async def _load_and_profile(
        self, descriptions: list[shard_pb2.Description]
    ) -> tuple[ServingPlan, list[shard_pb2.ShardState]]:
        """Loads with one KV block, and gives the KV cache what the largest step leaves."""
        self._plan.kv_blocks = 1
        async with ShardGroup(self.sockets) as shards:
            await shards.load(await self._load_requests())
            pairs = zip(descriptions, await shards.measure(), strict=True)
            peaks = [before.free_memory_bytes - after.free_memory_bytes for before, after in pairs]
            profile = Profile(peaks, self._plan.state_slots)
            plan = make_plan(self._flags.for_planning(), descriptions, host_memory_bytes(), profile)
            self._profiled_blocks = plan.kv_blocks
            return plan, await shards.warm_up(plan.kv_blocks)

    async def _load_and_warm_up(self) -> list[shard_pb2.ShardState]:
        async with ShardGroup(self.sockets) as shards:
            await shards.load(await self._load_requests())
            # As at the first start, the KV cache comes last, since loading needs room to work in.
            return await shards.warm_up(self._profiled_blocks)

    async def _load_requests(self) -> list[shard_pb2.LoadRequest]:
        own = shard_pb2.LoadRequest(
            plan=self._plan,
            model_folder=str(self._model_folder),
            rendezvous=f"file://{self._folder.path}/rendezvous-{self.epoch}",
            epoch=self.epoch,
            tokenizer_folder=str(self.tokenizer_folder),
            ranks_on_node=len(self._local.sockets),
        )
        by_node = await self._leader.load_requests(own) if self._leader else [own]
        requests = [deepcopy(request) for request in by_node for _ in self._local.sockets]
        for rank, request in enumerate(requests):
            request.rank, request.plan.kernels = rank, self._kernels[rank]
        return requests
