"""How fast RoPE rotates each pair of features, which for some kinds depends on the sequence's length."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graft_server.kernels.interface import Op
from graft_server.layers.binder import Binder


@dataclass(frozen=True)
class Rope:
    inv_freq: tuple[float, ...]
    attention_scaling: float = 1
    # The longest sequence that the scaling is meant for, where max_position_embeddings may not say.
    max_positions: int = 0
    # The longest sequence that takes `inv_freq`; zero if all do.
    fixed_until: int = 0
    # Longer ones all take these (LongRoPE), or else a base that grows with their length (dynamic).
    long_inv_freq: tuple[float, ...] = ()
    base: float = 0
    growth: float = 0

    def table(self, longest: int) -> Tensor:
        """As the `rope_cos_sin` kernel takes it; in float32, as transformers computes it."""
        fixed = torch.tensor([self.inv_freq])
        if not 0 < self.fixed_until < longest:
            return fixed
        return torch.cat([fixed.expand(self.fixed_until, -1), self._beyond(longest)])

    def _beyond(self, longest: int) -> Tensor:
        if self.long_inv_freq:
            return torch.tensor([self.long_inv_freq])
        width, lengths = 2 * len(self.inv_freq), torch.arange(self.fixed_until, longest)[:, None] + 1
        stretch = self.growth * lengths / self.fixed_until - (self.growth - 1)
        return default_inv_freq(self.base * stretch ** (width / (width - 2)), width)


def bind_cos_sin(binder: Binder, ropes: Sequence[Rope], max_seq_len: int) -> tuple[list[Op], list[Tensor]]:
    """The ops that compute each distinct RoPE's angles once, and for each of `ropes` its buffer."""
    kernels, ops, buffers = binder.kernels, [], dict[Rope, Tensor]()
    for rope in dict.fromkeys(ropes):
        buffers[rope] = binder.buffer(f"cos_sin {len(buffers)}", 2 * len(rope.inv_freq))
        table = rope.table(max_seq_len).to(kernels.device)
        ops.append(kernels.rope_cos_sin(table, rope.attention_scaling, buffers[rope]))
    return ops, [buffers[rope] for rope in ropes]


def length_regimes(ropes: Sequence[Rope]) -> tuple[int, bool]:
    """The longest prompt whose length has no effect, or zero; and whether all longer ones act alike."""
    varying = [rope for rope in ropes if rope.fixed_until]
    limits = {rope.fixed_until for rope in varying}
    return min(limits, default=0), len(limits) == 1 and all(rope.long_inv_freq for rope in varying)


def default_inv_freq(base: Tensor | float, width: int) -> Tensor:
    return torch.reciprocal(base ** (torch.arange(0, width, 2).float() / width))
