"""`--dry-run`: the memory plan, from the model's config alone."""

import asyncio

from graft_common.sizes import format_bytes, host_memory_bytes
from graft_launcher.config.all_flags import Flags
from graft_launcher.planning.plan import counted, make_plan, state_notices, weight_types
from graft_launcher.processes.children import Children
from graft_launcher.processes.local_shards import LocalShards
from graft_launcher.processes.private_folder import PrivateFolder, private_folder
from graft_proto.shard_pb2 import Description
from graft_store.models.name import ModelName
from graft_store.models.sources import ModelFiles, open_model
from graft_store.sources.hub_access import hub_cache_folder, server_token

TYPICAL_RANK = 16


def dry_run(flags: Flags, name: ModelName, shard_count: int) -> list[str]:
    """Raises LaunchError where a real start would be refused."""
    hub_cache = hub_cache_folder(flags.model.huggingface_hub_cache)
    model = open_model(name, hub_cache, server_token(), flags.model.execution.trust_remote_code)
    with private_folder() as folder:
        description = asyncio.run(_describe(flags, model, folder))
    if flags.model.device_memory:
        description.device_type, description.free_memory_bytes = "cuda", flags.model.device_memory
    shard_count *= flags.nodes.nnodes
    plan = make_plan(flags.for_planning(), [description] * shard_count, host_memory_bytes())

    budget, tokens = plan.budget, plan.kv_blocks * description.block_size
    adapter_bytes = 2 * TYPICAL_RANK * description.adapter_parameters
    adapters = min(
        flags.adapters.max_active_adapters, plan.adapter_bytes_per_rank * shard_count // adapter_bytes
    )
    where = "of memory" if description.device_type == "cpu" else "on each GPU"
    rows = {
        "Model": f"{model.id} ({description.model_type}, {description.parameters / 1e6:,.1f}M parameters)",
        "Free": f"{format_bytes(budget.free_bytes)} {where}",
        "Weights": f"{format_bytes(budget.weight_bytes)} in {weight_types(description, plan.dtype)}",
        "Step": f"{format_bytes(budget.working_bytes - budget.image_bytes)} for {plan.limits.step:,} tokens",
    }
    if budget.image_bytes:
        rows["Images"] = (
            f"{format_bytes(budget.image_bytes)} for the encoder cache and the vision tower's activations, "
            f"and {format_bytes(budget.tower_bytes)} of the weights"
        )
    if description.kv_shapes:
        rows["KV cache"] = (
            f"{format_bytes(tokens * budget.kv_bytes_per_token)}: {tokens:,} tokens, "
            f"or {tokens // plan.limits.total:,} requests of {plan.limits.total:,}"
        )
    if plan.state_slots:
        rows["State"] = (
            f"{format_bytes(plan.state_slots * budget.state_bytes_per_slot)}: "
            f"{counted(plan.state_slots, 'slot')}, each for a running request or a snapshot"
        )
    rows["Adapters"] = (
        f"{format_bytes(budget.adapter_bytes)}: {adapters:,} of rank {TYPICAL_RANK} on every "
        f"projection in 16 bits, at {format_bytes(adapter_bytes)} each"
    )
    notices = [*plan.notices, *state_notices(flags.batching, plan.state_slots)]
    return [*(f"{label:<10}{text}" for label, text in rows.items()), *notices]


async def _describe(flags: Flags, model: ModelFiles, folder: PrivateFolder) -> Description:
    children = Children(flags.telemetry.json_output)
    shard = LocalShards(flags.model, flags.telemetry, 1, folder, children)
    try:
        await shard.start()
        return (await shard.unless_one_exits(shard.describe(model)))[0]
    finally:
        await children.stop()
