"""Finds the parts of transformers' model that Graft's kernels take over, and names their weights."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.func import functional_call
from transformers.pytorch_utils import Conv1D

from graft_common.errors import RefusalError
from graft_server.models.transformers_impl.naming import Naming
from graft_server.weights.layout import WeightName, WeightSlice

ROUTER_CLASS = re.compile("Router|Gate$|Gating$")
ROUTER_NAME = re.compile(r"router|(^|[._])gate$")


@dataclass(frozen=True, eq=False)
class Matrix:
    """What becomes one `Projection`."""

    slices: tuple[WeightSlice, ...]
    biased: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return sum(len(each.rows) for each in self.slices), len(self.slices[0].columns)


@dataclass(frozen=True)
class Experts:
    # For each expert. The first makes the gate too, if there is one.
    up: list[Matrix]
    down: list[Matrix]
    # The module's parameters that they take the place of.
    stacks: tuple[str, ...]
    # Whether it gets every token for every expert, as zeros where that was not chosen.
    is_dense: bool = False


class Anatomy:
    """Modules go by their names. Any that is not listed here stays as transformers wrote it."""

    def __init__(self, model: Any) -> None:
        self.model, self.naming = model, Naming(model)
        self._plain_classes: dict[type, bool] = {}
        modules = dict(model.named_modules())
        self.embedding = self._find(modules, "embedding", nn.Embedding, "get_input_embeddings", "")
        self.head = self._find(modules, "head", nn.Linear, "get_output_embeddings", "lm_head")
        if not self._is_plain(modules[self.head]):
            raise RefusalError(f"{type(model).__name__} is not served: {self.head} is no plain linear layer.")
        self.linears: dict[str, Matrix] = {}
        # These pass their `weight` to `linear` themselves, and PEFT adapts it as a parameter.
        self.routers: dict[str, Matrix] = {}
        self.experts: dict[str, Experts] = {}
        for name, module in modules.items():
            if name != self.head:
                self._classify(name, module)
        self.tied_groups = self._tied_groups()
        self.shared_modules = self._shared_modules(modules)

    @property
    def matrices(self) -> list[Matrix]:
        of_experts = [matrix for each in self.experts.values() for matrix in (*each.up, *each.down)]
        return [*self.linears.values(), *self.routers.values(), *of_experts]

    @property
    def ties_head(self) -> bool:
        tables = {f"{self.embedding}.weight", f"{self.head}.weight"}
        return any(tables <= set(group) for group in self.tied_groups)

    def _find(self, modules: dict[str, Any], role: str, kind: type, getter: str, usual_name: str) -> str:
        try:
            found = getattr(self.model, getter)() or modules.get(usual_name)
        except (NotImplementedError, AttributeError):
            found = None
        if not isinstance(found, kind):
            raise RefusalError(
                f"{type(self.model).__name__} is not served: it has no single {role} for text tokens."
            )
        return next(name for name, module in modules.items() if module is found)

    def _classify(self, name: str, module: Any) -> None:
        weight = module._parameters.get("weight")
        if type(module) is Conv1D or (isinstance(module, nn.Linear) and self._is_plain(module)):
            part = self._whole(name, weight, transposed=type(module) is Conv1D)
            # As in the native families, --quantize leaves routers alone.
            part = replace(part, quantizable=not ROUTER_NAME.search(name))
            self.linears[name] = Matrix((part,), module.bias is not None)
        elif isinstance(module, nn.Linear):
            return
        elif ROUTER_CLASS.search(type(module).__name__) and weight is not None and weight.dim() == 2:
            self.routers[name] = Matrix((self._whole(name, weight),))
        elif hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
            # transformers' `use_experts_implementation` sets these, and so vouches for what the module does.
            up = "gate_up_proj" if module.has_gate else "up_proj"
            self.experts[name] = self._stacked_experts(name, up, module.is_transposed)
        elif type(module).__name__ == "Llama4TextExperts":
            self.experts[name] = replace(
                self._stacked_experts(name, "gate_up_proj", transposed=True), is_dense=True
            )
        elif type(module).__name__ == "DbrxExperts" and hasattr(module, "num_experts"):
            self.experts[name] = _dbrx_experts(name, module)

    def _whole(self, module: str, weight: Any, transposed: bool = False) -> WeightSlice:
        shape = tuple(weight.shape[::-1] if transposed else weight.shape)
        aliases = self.naming.aliases(f"{module}.weight")
        names = tuple(WeightName(each, shape, transposed=transposed) for each in aliases)
        return WeightSlice(names, range(shape[0]), range(shape[1]))

    def _stacked_experts(self, module: str, up: str, transposed: bool) -> Experts:
        ups, downs = (self._stacked(f"{module}.{each}", transposed) for each in (up, "down_proj"))
        return Experts(ups, downs, (up, "down_proj"))

    def _stacked(self, stack: str, transposed: bool) -> list[Matrix]:
        experts, outputs, inputs = self.naming.tensors[stack].shape
        if transposed:
            outputs, inputs = inputs, outputs
        sources = [] if transposed else self.naming.expert_sources(stack)
        rows = outputs // max(1, len(sources))

        def part(expert: int, position: int) -> WeightSlice:
            apart = self.naming.aliases(sources[position].replace("*", str(expert))) if sources else []
            names = [WeightName(each, (rows, inputs)) for each in apart]
            names.append(WeightName(stack, (experts, outputs, inputs), position * rows, expert, transposed))
            return WeightSlice(tuple(names), range(rows), range(inputs), quantizable=True)

        positions = range(outputs // rows)
        return [Matrix(tuple(part(expert, each) for each in positions)) for expert in range(experts)]

    def _is_plain(self, module: nn.Linear) -> bool:
        """A subclass may do more than its base, or just do the same another way."""
        if type(module).forward is nn.Linear.forward:
            return True
        if type(module) not in self._plain_classes:
            draw = torch.Generator().manual_seed(0)
            values = {
                name: torch.randn(each.shape, generator=draw) for name, each in module.named_parameters()
            }
            x = torch.randn(1, 3, module.in_features, generator=draw)
            try:
                expected = nn.functional.linear(x, values["weight"], values.get("bias"))
                torch.testing.assert_close(functional_call(module, values, x), expected, atol=1e-3, rtol=1e-4)
                self._plain_classes[type(module)] = values.keys() <= {"weight", "bias"}
            except Exception:  # It may take other arguments or shapes altogether.
                self._plain_classes[type(module)] = False
        return self._plain_classes[type(module)]

    def _tied_groups(self) -> list[list[str]]:
        """The names of each parameter that has several."""
        groups: dict[int, list[str]] = defaultdict(list)
        tensors, ties = self.naming.tensors, dict(getattr(self.model, "all_tied_weights_keys", {}))
        if self.model.is_remote_code() and self.model.config.tie_word_embeddings:
            ties.setdefault(f"{self.head}.weight", f"{self.embedding}.weight")
        for name in tensors:
            groups[id(tensors.get(ties.get(name, name), tensors[name]))].append(name)
        return [group for group in groups.values() if len(group) > 1]

    def _shared_modules(self, modules: dict[str, Any]) -> set[str]:
        """Those with several parents, of which PEFT adapts only the first's use."""
        parents = Counter(child for module in modules.values() for child in module._modules.values())
        return {name for name, module in modules.items() if parents[module] > 1}


def _dbrx_experts(name: str, module: Any) -> Experts:
    """They are nearly all of DBRX. Each parameter has one expert's rows after another's."""
    hidden, inner, count = module.hidden_size, module.ffn_hidden_size, module.num_experts

    def up(stack: str, expert: int) -> WeightSlice:
        whole = WeightName(f"{name}.mlp.{stack}", (count * inner, hidden), expert * inner)
        return WeightSlice((whole,), range(inner), range(hidden), quantizable=True)

    def down(expert: int) -> WeightSlice:
        whole = WeightName(f"{name}.mlp.w2", (hidden, count * inner), transposed=True)
        return WeightSlice(
            (whole,), range(hidden), range(expert * inner, (expert + 1) * inner), quantizable=True
        )

    return Experts(
        [Matrix((up("w1", each), up("v1", each))) for each in range(count)],
        [Matrix((down(each),)) for each in range(count)],
        ("mlp.w1", "mlp.v1", "mlp.w2"),
    )
