"""From the flags and the shards' descriptions to one plan for all ranks. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from graft_common.errors import LaunchError
from graft_common.sizes import format_bytes
from graft_launcher.config.flags.batching import BatchingFlags
from graft_launcher.config.flags.declaration import changed_flags, flag_name
from graft_launcher.config.flags.model import ExecutionFlags
from graft_launcher.config.flags.nodes import NodeFlags
from graft_launcher.config.plan_flags import PlanFlags
from graft_launcher.planning.budget import CPU_DEFAULTS, GPU_DEFAULTS, DeviceBudget, DeviceDefaults
from graft_launcher.planning.cache_sizes import CacheSizer
from graft_launcher.planning.partition import RankPartition, head_bounds, layer_bounds
from graft_proto.shard_pb2 import TASK_GENERATE, Description, VisionFootprint

ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
DEFAULT_CONTEXT_TOKENS = 4096
DEFAULT_ADAPTER_SHARE = 0.1
DEFAULT_HOST_ADAPTER_SHARE = 0.2


@dataclass(frozen=True)
class TokenLimits:
    input: int
    total: int
    step: int


@dataclass(frozen=True)
class ServingPlan:
    dtype: str
    head_bounds: list[int]
    layer_bounds: list[int]
    limits: TokenLimits
    kv_blocks: int
    state_slots: int
    adapter_bytes_per_rank: int
    host_adapter_bytes_per_rank: int
    notices: list[str]
    # Of the memory that runs out first.
    budget: DeviceBudget
    text_only: bool


@dataclass(frozen=True)
class Profile:
    """A measurement of the largest step."""

    # Rank by rank: what it took, with the weights and the state slots.
    peak_bytes: Sequence[int]
    # These were allocated with the weights, so their number stands.
    state_slots: int


def served_dtype(flags: ExecutionFlags, model: Description) -> str:
    return flags.dtype or (
        "float16" if model.dtype == "float32" and model.device_type != "cpu" else model.dtype
    )


def make_plan(
    flags: PlanFlags, descriptions: Sequence[Description], host_bytes: int, profile: Profile | None = None
) -> ServingPlan:
    """The descriptions go rank by rank, over all nodes."""
    model = descriptions[0]
    on_cpu = model.device_type == "cpu"
    defaults = CPU_DEFAULTS if on_cpu else GPU_DEFAULTS
    dtype = served_dtype(flags.execution, model)
    ranks_per_node = len(descriptions) // flags.nodes.nnodes
    ranks_per_device = ranks_per_node if on_cpu else 1
    heads_by_rank, layers_by_stage = _partition(flags.nodes, descriptions, ranks_per_device)
    is_decoder = not model.is_encoder
    limits = (_decoder_limits if is_decoder else _encoder_limits)(flags, model.max_positions, defaults)
    step_bytes = model.step_fixed_bytes + limits.step * model.step_bytes_per_token
    held_dtype = "float32" if dtype == "bfloat16" and model.lacks_bfloat16 else dtype
    partitions = [
        RankPartition(range(*own), range(*heads))
        for own in pairwise(layers_by_stage)
        for heads in pairwise(heads_by_rank)
    ]
    is_spread = flags.nodes.nnodes > 1 or len(layers_by_stage) > 2
    text_only = is_spread or not flags.images.max_images
    vision = VisionFootprint() if text_only else model.vision
    tower_bytes = ranks_per_device * vision.parameters * ELEMENT_BYTES[held_dtype]
    image_tokens = min(vision.max_tokens, limits.total)
    image_bytes = ranks_per_device * (vision.fixed_bytes + image_tokens * vision.bytes_per_token)
    budgets = []
    for first in range(0, len(descriptions), ranks_per_device):
        own = slice(first, first + ranks_per_device)
        free = min(description.free_memory_bytes for description in descriptions[own])
        budget = _budget(flags, model, free, partitions[own], held_dtype, len(descriptions))
        budget = replace(
            budget,
            weight_bytes=budget.weight_bytes + tower_bytes,
            tower_bytes=tower_bytes,
            image_bytes=image_bytes,
        )
        working_bytes = ranks_per_device * (defaults.margin_bytes + step_bytes) + image_bytes
        if profile:
            loaded_bytes = budget.weight_bytes + profile.state_slots * budget.state_bytes_per_slot
            working_bytes = max(profile.peak_bytes[own]) - loaded_bytes + defaults.margin_bytes + image_bytes
        budgets.append(replace(budget, working_bytes=working_bytes, node=first // ranks_per_node))
    kv_blocks = state_slots = 0
    if is_decoder:
        sizer = CacheSizer(flags, budgets, defaults, limits.total, model.block_size)
        state_slots = profile.state_slots if profile else sizer.state_slots()
        kv_blocks = sizer.kv_blocks(state_slots)
    kv_tokens = kv_blocks * model.block_size
    budget = min(
        budgets, key=lambda each: each.spare_bytes / max(each.cache_bytes(kv_tokens, state_slots), 1)
    )
    _check_fit(flags, model, budget, kv_tokens, state_slots, held_dtype)
    notices = _notices(flags, model, limits)
    if is_spread and flags.images.max_images and model.HasField("vision"):
        notices.append("This model serves text only, since images need one node and --pipeline-stages 1.")
    if 0 < kv_tokens < (flags.batching.max_batch_total_tokens or 0):
        notices.append(f"--max-batch-total-tokens is lowered to the {kv_tokens} tokens that fit in memory.")
    host_adapter_bytes = flags.adapter_memory.adapter_host_memory
    if host_adapter_bytes is None:
        host_adapter_bytes = 0 if on_cpu else int(host_bytes * DEFAULT_HOST_ADAPTER_SHARE)
    elif host_adapter_bytes > host_bytes:
        raise LaunchError(f"--adapter-host-memory is over the host's {format_bytes(host_bytes)}: lower it.")
    per_rank = (
        min(each.adapter_bytes for each in budgets) // ranks_per_device,
        host_adapter_bytes // ranks_per_node,
    )
    return ServingPlan(
        dtype,
        heads_by_rank,
        layers_by_stage,
        limits,
        kv_blocks,
        state_slots,
        *per_rank,
        notices,
        budget,
        text_only,
    )


def _partition(
    nodes: NodeFlags, descriptions: Sequence[Description], ranks_per_device: int
) -> tuple[list[int], list[int]]:
    """The bounds of the tensor parallel ranks' heads, and of the pipeline stages' layers."""
    model, stages = descriptions[0], nodes.pipeline_stages or nodes.nnodes
    if model.model_impl == "transformers" and len(descriptions) > 1:
        raise LaunchError(
            f"This {model.model_type} model runs on transformers' code, which takes one shard. "
            "Use --num-shard 1 on one node, with --quantize if the model does not fit."
        )
    tensor_parallel_size, left_over = divmod(len(descriptions), stages)
    if left_over:
        raise LaunchError(
            f"--pipeline-stages {stages} must divide the {len(descriptions)} shards of all nodes: "
            "change it, or --num-shard."
        )
    if stages > 1 and model.is_encoder:
        raise LaunchError("An encoder is not split into stages: use --pipeline-stages 1.")
    free = [description.free_memory_bytes // ranks_per_device for description in descriptions]
    memories = [
        min(free[first : first + tensor_parallel_size]) for first in range(0, len(free), tensor_parallel_size)
    ]
    kv_heads = max((shape.heads for shape in model.kv_shapes), default=model.heads)
    heads = head_bounds(model.heads, kv_heads, tensor_parallel_size)
    return heads, layer_bounds(model.layers, memories)


def weight_types(model: Description, dtype: str) -> str:
    return f"{model.quantization} and {dtype}" if model.quantization else dtype


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number:,} {noun}s"


def _step_tokens(batching: BatchingFlags, default: int) -> int:
    step = batching.max_step_tokens or default
    return min(step, batching.max_batch_prefill_tokens or step)


def _decoder_limits(flags: PlanFlags, max_positions: int, defaults: DeviceDefaults) -> TokenLimits:
    by_default = max_positions if flags.limits.full_context else min(DEFAULT_CONTEXT_TOKENS, max_positions)
    total = flags.limits.max_total_tokens or by_default
    longest_input = flags.limits.max_input_length or total - 1
    if total > max_positions:
        raise LaunchError(
            f"--max-total-tokens {total} is over the model's context: use {max_positions} or less."
        )
    if longest_input >= total:
        raise LaunchError(
            f"--max-input-length {longest_input} must be less than --max-total-tokens, "
            f"which is {total} by default: "
            f"set both. The model's context is {max_positions}."
        )
    return TokenLimits(longest_input, total, _step_tokens(flags.batching, defaults.step_tokens))


def _encoder_limits(flags: PlanFlags, max_positions: int, defaults: DeviceDefaults) -> TokenLimits:
    longest_input = min(
        max_positions, flags.limits.max_input_length or flags.limits.max_total_tokens or max_positions
    )
    step = _step_tokens(flags.batching, max(defaults.step_tokens, longest_input))
    if step < longest_input:
        raise LaunchError(
            f"An encoder processes a whole input in one step, and {step} tokens are too few for "
            f"{longest_input}: raise --max-step-tokens and --max-batch-prefill-tokens, or lower "
            "--max-input-length."
        )
    return TokenLimits(longest_input, longest_input, step)


def _budget(
    flags: PlanFlags,
    model: Description,
    free: int,
    partitions: Sequence[RankPartition],
    dtype: str,
    all_ranks: int,
) -> DeviceBudget:
    """For the ranks that share one memory."""
    if model.device_type != "cpu" and flags.batching.cuda_memory_fraction is not None:
        free = int(free * flags.batching.cuda_memory_fraction)
    if flags.adapter_memory.adapter_memory is None:
        fraction = flags.adapter_memory.adapter_memory_fraction
        adapter_bytes = int(free * (DEFAULT_ADAPTER_SHARE if fraction is None else fraction))
    else:
        adapter_bytes = flags.adapter_memory.adapter_memory * len(partitions) // all_ranks
    kv_width = sum(partition.cached_layers(model) * partition.kv_width(model) for partition in partitions)
    element = ELEMENT_BYTES[dtype]
    saved = model.packed_parameters * element - model.packed_bytes
    return DeviceBudget(
        free_bytes=free,
        weight_bytes=round(
            sum(
                model.parameters * element * it.of_weights(model) - saved * it.of_layers(model)
                for it in partitions
            )
        ),
        kv_bytes_per_token=2 * kv_width * (1 if model.fp8_cache else element),
        state_bytes_per_slot=round(model.state_bytes * sum(it.of_state(model) for it in partitions)),
        adapter_bytes=adapter_bytes,
    )


def _check_fit(
    flags: PlanFlags, model: Description, budget: DeviceBudget, kv_tokens: int, state_slots: int, dtype: str
) -> None:
    on_cpu = model.device_type == "cpu"
    kv_bytes, state_bytes = kv_tokens * budget.kv_bytes_per_token, state_slots * budget.state_bytes_per_slot
    if kv_bytes + state_bytes <= budget.spare_bytes:
        return
    remedies = []
    if state_bytes and (fitting := (budget.spare_bytes - kv_bytes) // budget.state_bytes_per_slot) > 0:
        remedies.append(f"--state-slots {fitting} or fewer")
    if dtype == "float32":
        remedies.append("--dtype bfloat16" if on_cpu else "--dtype float16")
    if not model.quantization:
        remedies.append(
            "--quantize q8 or q4" if on_cpu else "--quantize eetq (8 bits) or bitsandbytes-nf4 (4 bits)"
        )
    if not on_cpu and model.model_impl != "transformers":
        remedies.append("more GPUs with --num-shard")
    if not on_cpu and flags.batching.cuda_memory_fraction is not None:
        remedies.append("a higher --cuda-memory-fraction")
    if budget.spare_bytes > state_bytes:
        fitting = (budget.spare_bytes - state_bytes) // budget.kv_bytes_per_token
        remedies.append(f"a lower --max-total-tokens (about {fitting} tokens fit)")
    if for_images := budget.tower_bytes + budget.image_bytes:
        remedies.append(f"--max-images 0 (images take {format_bytes(for_images)})")
    if budget.working_bytes - budget.image_bytes > budget.free_bytes // 4:
        remedies.append("a lower --max-step-tokens")
    if budget.spare_bytes + budget.adapter_bytes > kv_bytes + state_bytes:
        flag = (
            "--adapter-memory-fraction" if flags.adapter_memory.adapter_memory is None else "--adapter-memory"
        )
        remedies.append(f"a lower {flag}")
    where = ("of memory" if on_cpu else "on each GPU") + f" on node {budget.node}" * (flags.nodes.nnodes > 1)
    needed = budget.free_bytes - budget.spare_bytes + kv_bytes + state_bytes
    caches = f"KV cache for {kv_tokens} tokens {format_bytes(kv_bytes)}, " * (kv_bytes > 0)
    if state_bytes:
        caches += f"{counted(state_slots, 'state slot')} {format_bytes(state_bytes)}, "
    raise LaunchError(
        f"The model needs {format_bytes(needed)} {where} and "
        f"{format_bytes(budget.free_bytes)} is free: weights {format_bytes(budget.weight_bytes)} "
        f"in {weight_types(model, dtype)}, {caches}"
        f"adapters {format_bytes(budget.adapter_bytes)}, "
        f"activations {format_bytes(budget.working_bytes)}.\nTry "
        f"{', or '.join([*remedies, 'a smaller model'])}."
    )


def _notices(flags: PlanFlags, model: Description, limits: TokenLimits) -> list[str]:
    batching = flags.batching
    notices = []
    if model.device_type == "cpu" and batching.cuda_memory_fraction is not None:
        notices.append("--cuda-memory-fraction has no effect on a CPU; see --memory-wiggle-room.")
    notices += _triton_notices(flags, model)
    if (flags.limits.max_input_length or 0) > limits.input:
        notices.append(f"--max-input-length is lowered to the model's context of {limits.input} tokens.")
    if (batching.max_step_tokens or 0) > limits.step:
        notices.append(f"--max-step-tokens is lowered to --max-batch-prefill-tokens {limits.step}.")
    if model.task != TASK_GENERATE and (batching.speculative_tokens or batching.max_token_gap_s):
        notices.append(
            "--speculative-tokens and --max-token-gap-s have no effect: this model does not decode."
        )
    if model.is_encoder and (batching.max_batch_total_tokens or batching.memory_wiggle_room is not None):
        notices.append(
            "--max-batch-total-tokens and --memory-wiggle-room have no effect: an encoder has no KV cache."
        )
    elif batching.max_batch_total_tokens and batching.memory_wiggle_room is not None:
        notices.append("--memory-wiggle-room has no effect: --max-batch-total-tokens sets the KV cache.")
    return notices


def state_notices(batching: BatchingFlags, state_slots: int) -> list[str]:
    """Apart from the plan's, since shards may turn out to need slots that were not planned."""
    if state_slots and batching.speculative_tokens:
        return [
            "--speculative-tokens has no effect: this model keeps a state for each request, which cannot "
            "take back a wrong draft token."
        ]
    if batching.state_slots and not state_slots:
        return ["--state-slots has no effect: this model has no recurrent layers."]
    return []


def _triton_notices(flags: PlanFlags, model: Description) -> list[str]:
    execution = flags.execution
    notices = []
    triton = execution.kernels == "triton" or (execution.kernels == "auto" and model.device_type != "cpu")
    if not triton and execution.moe_kernel != ExecutionFlags.moe_kernel:
        notices.append("--moe-kernel has no effect: it is for the triton back end.")
    for field in changed_flags(flags.batching.graphs):
        if not triton or model.task != TASK_GENERATE:
            notices.append(f"{flag_name(field)} has no effect: CUDA graphs are for decoding on a GPU.")
        elif flags.batching.graphs.eager and field != "eager":
            notices.append(f"{flag_name(field)} has no effect with --eager.")
    return notices
