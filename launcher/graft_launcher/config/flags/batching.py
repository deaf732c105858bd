"""What a step may hold, and the size of the KV cache."""

from dataclasses import dataclass, field
from typing import Annotated

from graft_launcher.config.flags.declaration import Section, Switch

memory = Section.MEMORY.flag


@dataclass(frozen=True, repr=False)
class CudaGraphFlags:
    compile: Annotated[
        bool, memory("Replay small steps as CUDA graphs, which is the default on a GPU.", "--compile")
    ] = False
    eager: Annotated[bool, memory("Run in eager mode, without CUDA graphs.", "--eager")] = False
    compile_max_batch_size: Annotated[
        int, memory("Steps with more tokens run without a CUDA graph.", min=1)
    ] = 256
    compile_max_rank: Annotated[
        int, memory("Steps with a higher LoRA rank run without a CUDA graph.", min=1)
    ] = 256


@dataclass(frozen=True, repr=False)
class BatchingFlags:
    max_step_tokens: Annotated[
        int | None,
        memory(
            "The token budget of one step. Longer prompts use chunked prefill. Default: 512 on a CPU, "
            "4096 on a GPU.",
            min=1,
        ),
    ] = None
    max_batch_prefill_tokens: Annotated[int | None, memory("An upper limit on --max-step-tokens.", min=1)] = (
        None
    )
    max_token_gap_s: Annotated[
        float | None,
        memory(
            "The target for inter-token latency, in seconds. While requests are decoding, a step takes "
            "only the prefill tokens that fit into this time. Default: 0.2, or four usual steps if that "
            "is longer.",
            min=0.001,
        ),
    ] = None
    speculative_tokens: Annotated[
        int,
        memory(
            "The most draft tokens per step for prompt lookup speculative decoding. Outputs do not change.",
            min=0,
        ),
    ] = 0
    speculation_max_batch_size: Annotated[
        int, memory("Prompt lookup and Medusa pause while more requests than this are running.", min=0)
    ] = 32
    max_batch_total_tokens: Annotated[
        int | None,
        memory(
            "The size of the KV cache in tokens, lowered if it does not fit. Default: set by "
            "--memory-wiggle-room, and at most 4 GiB on a CPU unless one sequence needs more.",
            min=1,
        ),
    ] = None
    state_slots: Annotated[
        int | None,
        memory(
            "For a model with recurrent layers: how many states are kept, each for a running request or "
            "a snapshot in the prefix cache. Default: what half of the KV cache's memory holds.",
            min=1,
        ),
    ] = None
    prefix_caching: Annotated[Switch, memory("Reuse the KV cache of prompts that share a prefix.")] = "true"
    memory_wiggle_room: Annotated[
        float | None,
        memory(
            "The share that the KV cache and any state slots take of the memory that remains after weights "
            "and adapters. Default: 0.5 on a CPU, 0.9 on a GPU.",
            min=0,
            max=1,
        ),
    ] = None
    cuda_memory_fraction: Annotated[
        float | None, memory("The share of each GPU's free memory to use. Default: all.", min=0, max=1)
    ] = None
    graphs: CudaGraphFlags = field(default_factory=CudaGraphFlags)
