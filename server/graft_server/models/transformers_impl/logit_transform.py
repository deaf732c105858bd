"""What a model does to its head's output. Each names its scale or cap differently, so it is measured."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graft_server.layers.logits import LogitsHead, PreparedTile
from graft_server.models.transformers_impl.network import Network

# Zero shows the offsets, the largest a cap, and the second the scale. The others test the fit.
PROBES = (0.0, 2.0, 1e6, -40.0, -3.0, 0.5, 17.0)
# Of a token that the model never lets through.
MASKED = -1e30


@dataclass(frozen=True)
class LogitTransform:
    scale: float
    soft_cap: float | None
    # For each token, unless all are zero.
    offsets: Tensor | None

    def apply(self, logits: Tensor) -> Tensor:
        """In place."""
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.soft_cap:
            logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
        return logits if self.offsets is None else logits.add_(self.offsets[: logits.shape[1]])


def measure_logit_transform(network: Network, vocab_size: int) -> LogitTransform:
    given = torch.tensor(PROBES, device=network.device)[:, None].repeat(1, vocab_size)
    logits = network.run(list(range(len(PROBES))), head_output=given).logits.float()
    # Some cut off the rows that only pad the head.
    logits = torch.nn.functional.pad(logits, (0, vocab_size - logits.shape[1]), value=MASKED).clamp(
        min=MASKED
    )
    offsets = logits[0]
    small, large = (logits[1:3] - offsets)[:, offsets.argmax()].tolist()
    scale, soft_cap = small / PROBES[1], None
    if 0 < small < large < scale * PROBES[2] / 2:
        scale, soft_cap = large * math.atanh(small / large) / PROBES[1], large
    transform = LogitTransform(scale, soft_cap, offsets if offsets.any() else None)
    if not torch.allclose(transform.apply(given), logits, rtol=1e-4, atol=1e-4):
        raise ValueError("it does more to its logits than a scale, a soft cap and an offset")
    return transform


class TransformedLogitsHead(LogitsHead):
    def __init__(self, transform: LogitTransform, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._transform = transform

    def run(self, tiles: Sequence[PreparedTile]) -> Iterator[Tensor]:
        return map(self._transform.apply, super().run(tiles))
