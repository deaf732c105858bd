"""An adapter as plain tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graft_server.kernels.interface import AdapterTensors, TokenRows, Update


class PlainAdapter:
    def __init__(self, source: AdapterTensors, device: torch.device, copy: bool) -> None:
        self.nbytes = 0

        def move(tensor: Tensor) -> Tensor:
            self.nbytes += tensor.nbytes
            return tensor.to(device, copy=copy)

        def move_update(update: Update) -> Update:
            gain, shift = (None if each is None else move(each) for each in (update.gain, update.shift))
            return Update(move(update.a), move(update.b), update.scale, gain, shift)

        embedding, head = (
            each and TokenRows(each.ids, move(each.rows)) for each in (source.embedding, source.head)
        )
        self.tensors = AdapterTensors(
            {
                site: [each and move_update(each) for each in slices]
                for site, slices in source.updates.items()
            },
            embedding,
            head,
        )


# Each adapter in a batch, with a flag for each token that says whether it uses it.
Users = Sequence[tuple[PlainAdapter, Tensor]]
