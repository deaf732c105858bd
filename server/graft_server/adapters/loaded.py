"""An adapter that is ready for steps."""

from dataclasses import dataclass

from torch import Tensor

from graft_server.kernels.interface import Adapter
from graft_server.pooling.pooler import Pooler
from graft_server.text.adapter_tokenizer import AdapterTokenizer


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    packed: Adapter
    vocab_size: int
    # Whether its logits need more than the head's projection: rows of its own, or another width.
    changes_head: bool
    invocation_tokens: list[int]
    warnings: list[str]
    # Where the head has a bias: that of each token with a row of its own, and zero for the others.
    row_biases: Tensor | None = None
    # Only rank 0 has it.
    text: AdapterTokenizer | None = None
    # For these two, None stands for the base model's.
    pooler: Pooler | None = None
    suppressed_tokens: list[int] | None = None

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + (self.pooler.nbytes if self.pooler else 0)
