"""An adapter as plain tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graft_server.kernels.interface import AdapterTensors, LoraWeights, TokenRows


class ReferenceAdapter:
    def __init__(self, source: AdapterTensors, device: torch.device, copy: bool) -> None:
        self.nbytes = 0

        def move(tensor: Tensor) -> Tensor:
            self.nbytes += tensor.nbytes
            return tensor.to(device, copy=copy)

        def move_lora(lora: LoraWeights) -> LoraWeights:
            gain, shift = (None if each is None else move(each) for each in (lora.gain, lora.shift))
            return LoraWeights(move(lora.a), move(lora.b), lora.scale, gain, shift)

        embedding, head = (
            each and TokenRows(each.ids, move(each.rows)) for each in (source.embedding, source.head)
        )
        self.tensors = AdapterTensors(
            {
                module_id: [each and move_lora(each) for each in slices]
                for module_id, slices in source.loras.items()
            },
            embedding,
            head,
        )


# Each adapter in a batch, with a flag for each token that says whether it uses it.
AdapterMasks = Sequence[tuple[ReferenceAdapter, Tensor]]
