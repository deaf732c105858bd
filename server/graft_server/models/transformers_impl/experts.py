"""A mixture of experts on Graft's linear layers. The model's own code routes, and gates."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from graft_server.models.transformers_impl.anatomy import Experts
from graft_server.models.transformers_impl.weights import Weights


class ExpertsForward:
    """One of its methods takes the place of the module's `forward`."""

    def __init__(self, module: Any, experts: Experts, weights: Weights) -> None:
        self._module, self._up_name = module, experts.stacks[0]
        self._up, self._down = (list(map(weights.matmul, each)) for each in (experts.up, experts.down))

    def dense(self, hidden_states: Tensor) -> Tensor:
        """Llama 4's form. An expert makes zeros of zeros, so those rows are skipped."""
        x = hidden_states.view(len(self._up), -1, hidden_states.shape[-1])
        results = torch.zeros_like(x)
        for expert, is_chosen in enumerate(x.any(dim=-1).tolist()):
            if tokens := [token for token, chosen in enumerate(is_chosen) if chosen]:
                results[expert, tokens] = self._expert(expert, x[expert, tokens], tokens)
        return results.flatten(0, 1)

    def sparse(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, top_k = hidden_states.flatten(0, -2), top_k_index.shape[-1]
        choices: dict[int, list[int]] = defaultdict(list)
        for choice, expert in enumerate(top_k_index.flatten().tolist()):
            choices[expert].append(choice)
        results = x.new_empty(top_k_index.numel(), x.shape[-1])
        for expert, own in choices.items():
            tokens = [choice // top_k for choice in own]
            results[own] = self._expert(expert, x[tokens], tokens)
        mixed = results.view(len(x), top_k, -1) * top_k_weights.reshape(len(x), top_k, 1)
        return mixed.sum(dim=1).view(hidden_states.shape)

    def _expert(self, expert: int, x: Tensor, tokens: list[int]) -> Tensor:
        module, biased = self._module, getattr(self._module, "has_bias", False)
        up = self._up[expert](x, tokens)
        if biased:
            up += getattr(module, f"{self._up_name}_bias")[expert]
        y = self._down[expert](self._activate(up), tokens)
        if biased:
            y += module.down_proj_bias[expert]
        if getattr(module, "has_post_expert_norm", False):
            y = module._apply_post_expert_norm(y, torch.full((len(y),), expert, device=y.device))
        return y

    def _activate(self, up: Tensor) -> Any:
        module = self._module
        if hasattr(module, "has_gate"):
            return module._apply_gate(up) if module.has_gate else module.act_fn(up)
        # The experts of DBRX and Llama 4 are older than that interface.
        gate, up = up.chunk(2, dim=-1)
        return (module.act_fn if hasattr(module, "act_fn") else module.mlp.activation_fn)(gate) * up
