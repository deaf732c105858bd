"""What the worker needs of a model."""

from typing import Protocol

from torch import Tensor

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import Adapter
from graft_server.layers.binder import Binder
from graft_server.layers.logits import LogitsHead
from graft_server.spec.cache_groups import CacheGroup
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import ModelLayout


class Model(Protocol):
    spec: ModelSpec
    layout: ModelLayout
    # Without any, it keeps nothing between steps, and takes each prompt whole.
    cache_groups: list[CacheGroup]
    # Only the last stage of a pipeline has outputs.
    is_last_stage: bool
    # None where it has no LM head.
    logits_head: LogitsHead | None

    def load(self, binder: Binder, max_seq_len: int, kv_blocks: int) -> None: ...

    def other_stage_tensors(self) -> list[str]:
        """Patterns for the names of the tensors that only other stages read."""

    def profile_run(self, tokens: int, context: int) -> None:
        """Takes as much memory as the largest step can."""

    def capture_graph(self, max_rows: int, max_rank: int) -> None:
        """Once the caches have their last size."""

    def forward(self, batch: ForwardBatch[Adapter]) -> None: ...

    def copy_state(self, source: int, target: int) -> None:
        """From one state slot to another, in every recurrent layer."""

    def drop_state(self, slot: int) -> None:
        """Its request has ended, so what the slot holds may be freed."""

    def hidden_states(self, start: int, end: int) -> Tensor:
        """As transformers' `last_hidden_state`, for tokens of the last pass. The next may overwrite them."""
