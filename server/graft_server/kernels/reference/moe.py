"""A mixture of experts, one expert after another."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graft_server.kernels.interface import Activation, ClampedSwiglu, RoutingConfig
from graft_server.kernels.reference.adapter import AdapterMasks
from graft_server.kernels.reference.linear import ReferenceWeight, activate, linear_with_lora


def fused_moe(
    x: Tensor,
    scores: Tensor,
    routing: RoutingConfig,
    experts: Sequence[tuple[ReferenceWeight, ReferenceWeight]],
    activation: Activation | ClampedSwiglu,
    adapter_masks: AdapterMasks,
) -> Tensor:
    best, shares = _route(scores, routing)
    mixed = torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(experts):
        tokens, choices = torch.where(best == expert)
        if not len(tokens):
            continue
        expert_masks = [(adapter, used[tokens]) for adapter, used in adapter_masks]
        inner = linear_with_lora(x[tokens], gate_up, expert_masks)
        if isinstance(activation, ClampedSwiglu):
            activated = clamped_swiglu(inner, activation)
        else:
            activated = activate(inner, activation, gated=inner.shape[1] > down.inputs)
        mixed[tokens] += shares[tokens, choices, None] * linear_with_lora(activated, down, expert_masks)
    return mixed


def clamped_swiglu(x: Tensor, activation: ClampedSwiglu) -> Tensor:
    alpha, limit = activation
    gate = x[:, ::2].clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (x[:, 1::2].clamp(-limit, limit) + 1)


def sigmoid_ranking(sigmoids: Tensor, biases: Tensor | None, routing: RoutingConfig) -> Tensor:
    """What the choice goes by. Experts outside the token's best groups get -inf."""
    ranking = sigmoids if biases is None else sigmoids + biases
    if routing.top_groups == routing.num_groups:
        return ranking
    groups = ranking.view(len(ranking), routing.num_groups, -1)
    worst = groups.topk(2).values.sum(2).topk(routing.num_groups - routing.top_groups, largest=False).indices
    return groups.scatter(1, worst[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)


def sigmoid_shares(chosen: Tensor, routing: RoutingConfig) -> Tensor:
    return chosen / (chosen.sum(1, keepdim=True) + 1e-20) if routing.renormalize else chosen


def _route(scores: Tensor, routing: RoutingConfig) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their weights."""
    if routing.sigmoid:
        biases = scores.new_tensor(routing.biases) if routing.biases else None
        best = sigmoid_ranking(scores.sigmoid(), biases, routing).topk(routing.top_k).indices
        shares = sigmoid_shares(scores.gather(1, best).sigmoid(), routing)
    else:
        best_scores, best = scores.topk(routing.top_k)
        shares = best_scores.softmax(1) if routing.renormalize else scores.softmax(1).gather(1, best)
    return best, shares * scores.new_tensor(routing.scales)[best] if routing.scales else shares
