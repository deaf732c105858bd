"""How the names in a checkpoint become those of transformers' model in memory."""

import re
from typing import Any

# The module, so that `make gpu-report` can import this with a transformers that lacks `apply_renamings`.
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)


class Naming:
    """Made from a model that has all of its parameters still."""

    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._reversed: list[Any] = [each.reverse_transform() for each in reversed(self._renamings)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix = model.base_model_prefix
        self.tensors: dict[str, Any] = model.state_dict(keep_vars=True)

    def target(self, key: str) -> tuple[str, Any, str | None]:
        """The name that a key ends up under. If it is converted: by what, and as which of its sources."""
        name, pattern = rename_source_key(key, self._renamings, self._converters, self._prefix, self.tensors)
        if name not in self.tensors and key in self.tensors:
            return key, None, None
        converter = next((each for each in self._converters[::-1] if pattern in each.source_patterns), None)
        return name, converter, pattern

    def renamed(self, key: str) -> str:
        """Before any conversion."""
        return core_model_loading.apply_renamings(key, self._renamings)

    def aliases(self, name: str) -> list[str]:
        """The name, and the one that it had in transformers 4, which adapters of that time use."""
        old = core_model_loading.apply_renamings(name, self._reversed)
        is_alias = old != name and old not in self.tensors and self.renamed(old) == name
        return [name, old] if is_alias else [name]

    def expert_sources(self, stack: str) -> list[str]:
        """The matrices of expert `*` in this parameter, in order, where files hold them apart."""
        for converter in filter(only_stacks_experts, self._converters):
            target, *sources = (
                re.sub(r"[\\^$]", "", each)
                for each in (*converter.target_patterns, *converter.source_patterns)
            )
            if stack.endswith(target):
                return [stack.removesuffix(target) + source for source in sources]
        return []


def only_stacks_experts(converter: Any) -> bool:
    steps = [(type(each), getattr(each, "dim", None)) for each in converter.operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
