"""transformers' model with Graft's weights in it, which runs as far as the input of its head."""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graft_server.models.transformers_impl.anatomy import Anatomy, Matrix
from graft_server.models.transformers_impl.experts import ExpertsForward
from graft_server.models.transformers_impl.packed_weight import PackedWeight
from graft_server.models.transformers_impl.weights import Weights
from graft_server.weights.files import lacking
from graft_server.weights.layout import matrix as plain_matrix

# What models call their cache, as an argument and in their output.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Pass(NamedTuple):
    # [tokens, features], for the head.
    states: Tensor
    cache: Any
    # What the model made of `head_output`.
    logits: Tensor


class Network:
    def __init__(self, anatomy: Anatomy, weights: Weights) -> None:
        """Changes the anatomy's model in place."""
        self.model, self._weights, self.device = anatomy.model, weights, weights.device
        # The modules whose weight some code has computed with, where no adapter reaches it.
        self.read_directly: set[str] = set()
        self._head_inputs: list[Tensor] = []
        self._vocab_size = self.model.get_submodule(anatomy.head).weight.shape[0]
        self._arguments = inspect.signature(self.model.forward).parameters
        self._cache_name = next(filter(self._arguments.__contains__, CACHE_NAMES), "past_key_values")
        self._configs = {
            id(each): each for module in self.model.modules() if (each := vars(module).get("config"))
        }
        self._replace_modules(anatomy)
        self._load_other_tensors()

    def run(
        self,
        token_ids: list[int],
        *,
        attention: str = "eager",
        positions: list[int] | None = None,
        use_cache: bool = False,
        cache: Any = None,
        head_output: Tensor | None = None,
    ) -> Pass:
        """The head is not computed, since few tokens need logits. It gives `head_output` or a blank row."""
        for config in self._configs.values():
            config._attn_implementation_internal = attention
        arguments: dict[str, Any] = {"use_cache": use_cache, "return_dict": True}
        if positions is not None:
            arguments["position_ids"] = torch.tensor([positions], device=self.device)
        if cache is not None:
            arguments[self._cache_name] = cache
        blank = torch.zeros(1, self._vocab_size, device=self.device)
        self._head_output, self._head_inputs = blank if head_output is None else head_output, []
        with torch.no_grad():
            output = self.model(input_ids=torch.tensor([token_ids], device=self.device), **arguments)
        if [each.shape[:-1].numel() for each in self._head_inputs] != [len(token_ids)]:
            raise ValueError("its head does not take each token's hidden state exactly once")
        fields = dict(output.items())
        cache = next((fields[name] for name in CACHE_NAMES if name in fields), None)
        return Pass(self._head_inputs.pop().flatten(0, -2), cache, output.logits.flatten(0, -2))

    def _head(self, states: Tensor) -> Tensor:
        self._head_inputs.append(states)
        return self._head_output[None].clone()

    def _replace_modules(self, anatomy: Anatomy) -> None:
        weights, module = self._weights, self.model.get_submodule
        for name, matrix in anatomy.linears.items():
            self._pack(name, matrix)
            module(name).forward = weights.matmul(matrix)
        for name, matrix in anatomy.routers.items():
            self._pack(name, matrix, {nn.functional.linear: self._router(matrix)})
        for name, experts in anatomy.experts.items():
            forward = ExpertsForward(module(name), experts, weights)
            module(name).forward = forward.dense if experts.is_dense else forward.sparse
            for stack in experts.stacks:
                owner, _, attribute = f"{name}.{stack}".rpartition(".")
                parameters = module(owner)._parameters
                parameters[attribute] = PackedWeight.replacing(
                    parameters[attribute], self.device, _unreadable
                )
        # An embedding's own `forward` stays, since it may scale what it looks up.
        lookup = {nn.functional.embedding: lambda token_ids, *_, **__: weights.embed(token_ids)}
        for name, kernels in ((anatomy.embedding, lookup), (anatomy.head, None)):
            self._pack(name, Matrix((plain_matrix([name], *module(name).weight.shape),)), kernels)
        module(anatomy.head).forward = self._head

    def _pack(self, name: str, matrix: Matrix, kernels: Any = None) -> None:
        def values() -> Tensor:
            self.read_directly.add(name)
            loaded = self._weights.matrix(matrix)
            return loaded.T if matrix.slices[0].weight_names[0].transposed else loaded

        parameters = self.model.get_submodule(name)._parameters
        parameters["weight"] = PackedWeight.replacing(parameters["weight"], self.device, values, kernels)

    def _router(self, matrix: Matrix) -> Callable[..., Tensor]:
        multiply = self._weights.matmul(matrix)
        return lambda x, weight, bias=None: multiply(x) if bias is None else multiply(x) + bias

    def _load_other_tensors(self) -> None:
        for prefix, module in self.model.named_modules():
            prefix += "." * bool(prefix)
            for name, buffer in module._buffers.items():
                if buffer is not None:
                    is_saved = name not in module._non_persistent_buffers_set
                    stored = self._weights.tensor(prefix + name, buffer) if is_saved else None
                    module._buffers[name] = buffer.to(self.device) if stored is None else stored
            for name, parameter in list(module._parameters.items()):
                if parameter is not None and parameter.is_meta:
                    stored = self._weights.tensor(prefix + name, parameter)
                    stored = self._computed(module, prefix, name) if stored is None else stored
                    module._parameters[name] = nn.Parameter(stored, requires_grad=False)

    def _computed(self, module: Any, prefix: str, name: str) -> Tensor:
        """A parameter that its class leaves out of checkpoints, such as a table of sines."""
        lists = (getattr(self.model, f"_keys_to_ignore_on_{each}", None) for each in ("save", "load_missing"))
        patterns = [pattern for each in lists for pattern in each or ()]
        if len(module._parameters) > 1 or not any(re.search(each, prefix + name) for each in patterns):
            raise lacking(prefix + name)
        module.to_empty(device=self.device, recurse=False)
        self.model._init_weights(module)
        computed: Tensor = module._parameters[name]
        return computed


def _unreadable() -> Tensor:
    raise ValueError("its code reads the experts' weights outside their module")
