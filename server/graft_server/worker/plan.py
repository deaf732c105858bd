"""What the launcher has decided for every rank."""

from dataclasses import dataclass

from graft_server.sampling.params import Watermark


@dataclass(frozen=True)
class Plan:
    """The protocol's `Plan` documents the fields."""

    model_id: str
    revision: str
    dtype: str
    kernels: str
    head_bounds: tuple[int, ...]
    kv_blocks: int
    max_step_tokens: int
    max_total_tokens: int
    watermark_gamma: float = Watermark.gamma
    watermark_delta: float = Watermark.delta
    moe_kernel: str = "grouped"
    graph_rows: int = 0
    graph_rank: int = 0
    quantize: str = ""
    layer_bounds: tuple[int, ...] = ()
    state_slots: int = 0
    model_impl: str = "auto"
    trust_remote_code: bool = False
    text_only: bool = False
