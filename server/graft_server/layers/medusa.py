"""Medusa's heads. From one token's hidden state, head i guesses the token i + 1 places after the next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from graft_server.kernels.interface import Adapter, AdapterTensors, Kernels, TokenRows
from graft_server.kernels.transfer import upload
from graft_server.layers.logits import HeadAdapter, LogitsHead


@dataclass(frozen=True)
class AdapterLinear:
    """A matrix that is held as an adapter's own rows of the head, so it loads and leaves as adapters do."""

    packed: Adapter
    outputs: int
    bias: Tensor | None

    @classmethod
    def pack(cls, kernels: Kernels, weight: Tensor, bias: Tensor | None = None) -> Self:
        tensors = AdapterTensors({}, head=TokenRows(list(range(len(weight))), weight))
        own_bias = None if bias is None else bias.to(torch.float32, copy=True)
        return cls(kernels.pack_adapter(tensors), len(weight), own_bias)

    def uploaded(self, kernels: Kernels) -> Self:
        bias = None if self.bias is None else upload(self.bias, kernels.device)
        return replace(self, packed=kernels.upload_adapter(self.packed), bias=bias)

    def apply(self, kernels: Kernels, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), self.outputs)
        kernels.overwrite_logits(x, self.packed, out)
        return out if self.bias is None else out.add_(self.bias)


@dataclass(frozen=True)
class Medusa:
    # For each head.
    blocks: Sequence[Sequence[AdapterLinear]]
    # Version 1 has one for each head. Version 2 has none, and uses the model's LM head.
    outputs: Sequence[AdapterLinear]

    @property
    def nbytes(self) -> int:
        return sum(each.packed.nbytes for linears in (*self.blocks, self.outputs) for each in linears)

    def uploaded(self, kernels: Kernels) -> "Medusa":
        *blocks, outputs = ([each.uploaded(kernels) for each in own] for own in (*self.blocks, self.outputs))
        return Medusa(blocks, outputs)

    def propose(
        self, kernels: Kernels, lm_head: LogitsHead, states: Tensor, adapters: Sequence[HeadAdapter | None]
    ) -> list[list[int]]:
        """For each row of `states`, the likeliest token of each head."""
        by_head = [_through(blocks, kernels, states) for blocks in self.blocks]
        if self.outputs:
            logits = (output.apply(kernels, x) for output, x in zip(self.outputs, by_head, strict=True))
            return _likeliest(logits, len(states))
        # All heads at once, since reading the LM head is most of the cost.
        return _likeliest(
            lm_head.compute_logits_of(torch.cat(by_head), [*adapters] * len(by_head)), len(states)
        )


def _through(blocks: Sequence[AdapterLinear], kernels: Kernels, x: Tensor) -> Tensor:
    for block in blocks:
        x = x + torch.nn.functional.silu(block.apply(kernels, x))
    return x


def _likeliest(head_after_head: Iterator[Tensor], rows: int) -> list[list[int]]:
    return torch.cat([logits.argmax(dim=1) for logits in head_after_head]).view(-1, rows).T.tolist()
