"""Projections with LoRA, alone and as experts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from graft_server.kernels.interface import Activation, Update


@dataclass(frozen=True)
class DenseWeight:
    matrix: Tensor
    bias: Tensor | None
    widths: list[int]
    site: int

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes


@dataclass(frozen=True, eq=False)
class DeviceAdapter:
    projections: Mapping[int, Sequence[Update | None]]
    nbytes: int


# Each adapter in a batch, with a flag for each token that says whether it uses it.
Users = Sequence[tuple[DeviceAdapter, Tensor]]


def project(x: Tensor, weight: DenseWeight, users: Users) -> Tensor:
    y = functional.linear(x.to(weight.matrix.dtype), weight.matrix).float()
    if weight.bias is not None:
        y += weight.bias
    for adapter, used in users:
        for update, part in zip(
            adapter.projections.get(weight.site, ()), torch.split(y, weight.widths, 1), strict=False
        ):
            if update is None:
                continue
            updated = part[used] + update.scale * (x[used] @ update.a.float().T @ update.b.float().T)
            if update.gain is not None and update.shift is not None:
                updated = update.gain * updated + update.shift
            part[used] = updated
    return y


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
    experts: Sequence[tuple[DenseWeight, DenseWeight]],
    activation: Activation,
    users: Users,
) -> Tensor:
    best_scores, best = scores.topk(top_k)
    shares = best_scores.softmax(dim=-1)
    mixed = torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(experts):
        tokens, choices = torch.where(best == expert)
        own_users = [(adapter, used[tokens]) for adapter, used in users]
        activated = activate(project(x[tokens], gate_up, own_users), activation, gated=True)
        mixed[tokens] += shares[tokens, choices, None] * project(activated, down, own_users)
    return mixed
