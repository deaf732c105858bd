"""An adapter that is ready for steps."""

from dataclasses import dataclass

from graft_server.kernels.interface import Adapter
from graft_server.text.own import OwnText


@dataclass(frozen=True, eq=False)
class ResidentAdapter:
    packed: Adapter
    vocab_size: int
    # Whether its logits need more than the head's projection: rows of its own, or another width.
    changes_head: bool
    invocation_tokens: list[int]
    warnings: list[str]
    # Only the rank that speaks for all has it.
    text: OwnText | None = None
