"""An adapter that is ready for steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from graft_server.kernels.interface import Adapter, Kernels
from graft_server.layers.medusa import Medusa
from graft_server.pooling.pooler import Heads
from graft_server.text.adapter_tokenizer import AdapterTokenizer


@dataclass(frozen=True)
class TowerChanges:
    """Of an adapter that changes how images are encoded. Its LoRAs are packed with the decoder's."""

    parameters: Mapping[str, Tensor]
    # Why its requests may have no images, if so.
    refusal: str
    # Stands for the adapter in the encoder cache, without keeping its weights alive.
    identity: object = field(default_factory=object)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.parameters.values())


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
    tower: TowerChanges | None = None

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.packed, self.heads, self.medusa, self.tower) if each)

    def uploaded(self, kernels: Kernels) -> "LoadedAdapter":
        """The copy that steps use."""
        medusa = self.medusa.uploaded(kernels) if self.medusa else None
        return replace(self, packed=kernels.upload_adapter(self.packed), medusa=medusa)
