"""Projections with LoRA, alone and as experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from graft_server.kernels.interface import Activation, Update
from graft_server.kernels.quantized import Quantized
from graft_server.kernels.reference.adapter import Users


@dataclass(frozen=True)
class DenseWeight:
    matrix: Tensor
    bias: Tensor | None
    widths: list[int]
    site: int

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes


@dataclass(frozen=True)
class QuantizedWeight:
    """Stays packed, and is widened anew for each product."""

    slices: list[Tensor | Quantized]
    dtype: torch.dtype
    bias: Tensor | None
    widths: list[int]
    site: int

    @property
    def matrix(self) -> Tensor:
        return torch.cat(
            [(each if isinstance(each, Tensor) else each.dense()).to(self.dtype) for each in self.slices]
        )

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.slices)


PlainWeight = DenseWeight | QuantizedWeight


def project(x: Tensor, weight: PlainWeight, users: Users) -> Tensor:
    matrix = weight.matrix
    y = functional.linear(x.to(matrix.dtype), matrix).float()
    if weight.bias is not None:
        y += weight.bias
    for adapter, used in users:
        updates = adapter.tensors.updates.get(weight.site, ())
        for update, part in zip(updates, torch.split(y, weight.widths, 1), strict=False):
            if update:
                part[used] = _expand(part[used], x[used] @ update.a.float().T, update)
    return y


def look_up(ids: Tensor, table: DenseWeight, first: int, site: int | None, users: Users) -> Tensor:
    entries = (ids - first).clamp(0, len(table.matrix) - 1)
    y = table.matrix[entries].float()
    for adapter, used in users:
        for update in adapter.tensors.updates.get(site, ()) if site is not None else ():
            if update:
                y[used] = _expand(y[used], update.a[entries[used]].float(), update)
    y[entries + first != ids] = 0
    for adapter, used in users:
        if site is not None and (own := adapter.tensors.embedding):
            tokens, rows = torch.where(used[:, None] & (ids[:, None] == ids.new_tensor(own.ids)))
            y[tokens] = own.rows[rows].float()
    return y


def _expand(y: Tensor, shrunk: Tensor, update: Update) -> Tensor:
    y = y + update.scale * (shrunk @ update.b.float().T)
    return y if update.gain is None or update.shift is None else update.gain * y + update.shift


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    if gated:
        gate, up = x.chunk(2, dim=-1)
        return activate(gate, activation, gated=False) * up
    if activation == "silu":
        return functional.silu(x)
    if activation == "relu":
        return functional.relu(x)
    return functional.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def mix_experts(
    x: Tensor,
    scores: Tensor,
    top_k: int,
    experts: Sequence[tuple[PlainWeight, PlainWeight]],
    activation: Activation,
    users: Users,
    normalized: bool = True,
) -> Tensor:
    best_scores, best = scores.topk(top_k)
    shares = best_scores.softmax(dim=-1) if normalized else scores.softmax(dim=-1).gather(1, best)
    mixed = torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(experts):
        tokens, choices = torch.where(best == expert)
        if not len(tokens):
            continue
        own_users = [(adapter, used[tokens]) for adapter, used in users]
        activated = activate(project(x[tokens], gate_up, own_users), activation, gated=True)
        mixed[tokens] += shares[tokens, choices, None] * project(activated, down, own_users)
    return mixed
