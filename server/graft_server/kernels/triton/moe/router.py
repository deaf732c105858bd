"""Chooses and weighs each token's experts."""

from dataclasses import replace

import torch
from torch import Tensor

from graft_server.kernels.interface import RoutingConfig
from graft_server.kernels.reference.moe import sigmoid_ranking, sigmoid_shares
from graft_server.kernels.triton.batch import TritonBatch
from graft_server.kernels.triton.ops.routing import Routing, route


class Router:
    def __init__(self, config: RoutingConfig, device: torch.device) -> None:
        self._config = config
        self._biases, self._scales = (
            torch.tensor(each, dtype=torch.float32).to(device) if each else None
            for each in (config.biases, config.scales)
        )

    def __call__(self, scores: Tensor, batch: TritonBatch) -> Routing:
        config = self._config
        weights = scores.sigmoid() if config.sigmoid else scores
        ranking = sigmoid_ranking(weights, self._biases, config) if config.sigmoid else scores
        routing = route(ranking, batch.tables.tokens, config.top_k, config.renormalize, batch.shared.tiles)
        shares = routing.shares
        if config.sigmoid:
            chosen = weights.gather(1, routing.experts.view(len(scores), -1).long())
            shares = sigmoid_shares(chosen, config).flatten()
        if self._scales is not None:
            shares = shares * self._scales.index_select(0, routing.experts)
        return replace(routing, shares=shares)
