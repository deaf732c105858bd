"""Chooses and weighs each token's experts."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from graft_server.kernels.interface import RoutingConfig
from graft_server.kernels.reference.moe import sigmoid_ranking, sigmoid_shares
from graft_server.kernels.triton.batch import TritonBatch
from graft_server.kernels.triton.ops.routing import Routing, route


class Router:
    def __init__(self, config: RoutingConfig, device: torch.device, has_kernel: bool) -> None:
        self._config, self._has_kernel = config, has_kernel
        self._biases, self._scales = (
            torch.tensor(each, dtype=torch.float32).to(device) if each else None
            for each in (config.biases, config.scales)
        )

    def __call__(self, scores: Tensor, batch: TritonBatch) -> Routing:
        config = self._config
        weights = scores.sigmoid() if config.sigmoid else scores
        ranking = sigmoid_ranking(weights, self._biases, config) if config.sigmoid else scores
        if self._has_kernel:
            routing = route(ranking, batch.tables, config.top_k, config.renormalize, batch.shared.tiles)
        else:
            routing = _route_in_torch(ranking, batch.tables.by_adapter, config)
        shares = routing.shares
        if config.sigmoid:
            chosen = weights.gather(1, routing.experts.view(len(scores), -1).long())
            shares = sigmoid_shares(chosen, config).flatten()
        if self._scales is not None:
            shares = shares * self._scales.index_select(0, routing.experts)
        return replace(routing, shares=shares)


def _route_in_torch(scores: Tensor, by_adapter: Tensor, config: RoutingConfig) -> Routing:
    best_scores, best = scores.topk(config.top_k)
    shares = best_scores.softmax(1) if config.renormalize else scores.softmax(1).gather(1, best)
    own_pairs = torch.arange(best.numel(), dtype=torch.int32, device=best.device).view_as(best)
    pairs = (
        torch.full_like(scores, -1, dtype=torch.int32).scatter_(1, best, own_pairs)[by_adapter].T.contiguous()
    )
    members = pairs.gather(1, (pairs < 0).byte().argsort(dim=1, stable=True))
    before = pad((pairs >= 0).cumsum(1, dtype=torch.int32), (1, 0))
    return Routing(
        config.top_k, best.flatten().int(), shares.flatten(), members, before[:, -1].contiguous(), before
    )
