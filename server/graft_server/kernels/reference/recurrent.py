"""The recurrent kernels, for one sequence's tokens. Each moves its state on, in place."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from graft_server.kernels.interface import ScanConfig

L2_EPSILON = 1e-6


def causal_conv1d(x: Tensor, weight: Tensor, state: Tensor) -> Tensor:
    window = torch.cat([state.view(-1, x.shape[1]), x])
    state.copy_(window[len(x) :].flatten())
    return torch.stack([tap * window[first : first + len(x)] for first, tap in enumerate(weight)]).sum(0)


def gated_delta_rule(qkv: Tensor, dt: Tensor, beta: Tensor, config: ScanConfig, state: Tensor) -> Tensor:
    queries, keys, values = _by_head(qkv, config)
    queries, keys = (
        each * (each.square().sum(2, keepdim=True) + L2_EPSILON).rsqrt() for each in (queries, keys)
    )
    state, results = state.view(-1, config.key_size, config.value_size), []
    tokens = zip(queries, keys, values, _steps(dt, config)[1], beta.sigmoid()[..., None], strict=True)
    for query, key, value, decay, strength in tokens:
        state *= decay
        state += key[..., None] * (strength * (value - _read(key, state)))[:, None]
        results.append(_read(query, state))
    return torch.stack(results).flatten(1) / math.sqrt(config.key_size)


def mamba2_scan(qkv: Tensor, dt: Tensor, skip: Tensor, config: ScanConfig, state: Tensor) -> Tensor:
    state, results = state.view(-1, config.key_size, config.value_size), []
    for query, key, value, step, decay in zip(*_by_head(qkv, config), *_steps(dt, config), strict=True):
        state *= decay
        state += key[..., None] * (step[:, None] * value)[:, None]
        results.append(_read(query, state) + skip[:, None] * value)
    return torch.stack(results).flatten(1)


def _by_head(qkv: Tensor, config: ScanConfig) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each as [tokens, heads, features]."""
    group = torch.repeat_interleave(torch.tensor(config.head_bounds).diff()).to(qkv.device)
    width = (len(config.head_bounds) - 1) * config.key_size
    queries, keys = qkv[:, : 2 * width].view(len(qkv), 2, -1, config.key_size)[:, :, group].unbind(1)
    return queries, keys, qkv[:, 2 * width :].view(len(qkv), -1, config.value_size)


def _steps(dt: Tensor, config: ScanConfig) -> tuple[Tensor, Tensor]:
    """For each token and head: dt, and the state's decay."""
    steps = functional.softplus(dt + dt.new_tensor(config.dt_bias)).clamp(*config.dt_limit)
    return steps, (steps * dt.new_tensor(config.rates)).exp()[..., None, None]


def _read(vectors: Tensor, state: Tensor) -> Tensor:
    return (vectors[..., None] * state).sum(1)
