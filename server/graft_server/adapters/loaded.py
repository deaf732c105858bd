"""An adapter that is ready for steps."""

from dataclasses import dataclass, replace

from torch import Tensor

from graft_server.kernels.interface import Adapter, Kernels
from graft_server.layers.medusa import Medusa
from graft_server.pooling.pooler import Heads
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
    heads: Heads | None = None
    suppressed_tokens: list[int] | None = None
    medusa: Medusa | None = None

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.packed, self.heads, self.medusa) if each)

    def uploaded(self, kernels: Kernels) -> "LoadedAdapter":
        """The copy that steps use."""
        medusa = self.medusa.uploaded(kernels) if self.medusa else None
        return replace(self, packed=kernels.upload_adapter(self.packed), medusa=medusa)
