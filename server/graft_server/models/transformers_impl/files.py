"""A checkpoint's tensors under the names, and in the shapes, that transformers' model has in memory."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from graft_common.errors import RefusalError, first_line
from graft_server.models.transformers_impl.anatomy import Anatomy
from graft_server.models.transformers_impl.naming import only_stacks_experts
from graft_server.weights.files import BELONGING, TensorFiles

# A quantized matrix has several tensors beside its weight, or in place of it.
MODULE_AND_TENSOR = re.compile(r"(.*?)\.(weight\..*|[^.]*)")


class ConvertedFiles(TensorFiles):
    """Converts a tensor when it is read, so that the whole checkpoint is never in memory."""

    def __init__(self, folder: Path, anatomy: Anatomy) -> None:
        super().__init__(folder, modernize_names=False)
        self._anatomy, self._stored, self._readers = anatomy, self._readers, {}
        # transformers warns of a tensor that it has no use for, and so does `unused`.
        self._unused, self._unread = self._unread, set()
        # By the first name that a conversion yields: each key, and which of the sources it is.
        self._sources: dict[str, list[tuple[str, str]]] = defaultdict(list)
        # A stack of experts is read once for each expert.
        self._converted = lru_cache(maxsize=1)(self._convert)
        for key in sorted(self._stored, key=dot_natural_key):
            self._add(key)
        for group in anatomy.tied_groups:
            for stored in [name for name in group if name in self][:1]:
                self._readers |= {name: self._readers[stored] for name in group if name not in self}

    def unused(self) -> list[str]:
        """The keys that nothing has read, apart from those that the model's class expects to be left."""
        harmless = getattr(self._anatomy.model, "_keys_to_ignore_on_load_unexpected", None) or ()
        patterns = "|".join([*harmless, r"(inv_freq|position_ids|_scale|_zero_point|_shape)$"])
        return sorted(
            key
            for key in self._unused
            if not any(re.search(patterns, name) for name in (key, self._anatomy.naming.renamed(key)))
        )

    def _add(self, key: str) -> None:
        naming, reader = self._anatomy.naming, partial(self._read_stored, key)
        name, converter, pattern = naming.target(key)
        if converter and only_stacks_experts(converter):
            self._readers[naming.renamed(key)] = reader
        if name not in naming.tensors:
            self._add_quantization_tensor(key, reader)
        elif converter and pattern:
            self._sources[name].append((key, pattern))
            for target in converter.target_patterns:
                each = name.replace(converter.target_patterns[0], target)
                self._readers[each] = partial(self._read_converted, name, each)
        else:
            self._readers[name] = reader

    def _add_quantization_tensor(self, key: str, reader: Callable[[], Tensor]) -> None:
        """It follows its module's weight, unless that is converted, which its codes cannot be."""
        naming, found = self._anatomy.naming, MODULE_AND_TENSOR.fullmatch(key)
        weight, converter, _ = naming.target(f"{found[1]}.weight" if found else key)
        if found and not converter and weight in naming.tensors:
            # A module's weight may have become a parameter that stacks experts.
            is_suffix = found[2].startswith("weight")
            stem = weight if is_suffix else weight.removesuffix("weight")
            self._readers[stem + found[2].removeprefix("weight")] = reader
        elif not converter or only_stacks_experts(converter):
            self._readers.setdefault(naming.renamed(key), reader)

    def _read_stored(self, key: str) -> Tensor:
        self._unused.discard(key)
        return self._stored[key]()

    def _read_converted(self, first: str, name: str) -> Tensor:
        converted = self._converted(first)[name]
        tensor: Tensor = converted[0] if isinstance(converted, list) else converted
        return tensor

    def _convert(self, first: str) -> Any:
        model, sources = self._anatomy.model, self._sources[first]
        converter = copy.deepcopy(self._anatomy.naming.target(sources[0][0])[1])
        for key, pattern in sources:
            converter.add_tensor(first, key, pattern, partial(self._read_stored, key))
        try:
            return converter.convert(first, model=model, config=model.config)
        except Exception as error:  # Each conversion fails in its own way.
            raise RefusalError(
                f"transformers cannot make {first} from the checkpoint ({first_line(error)}). {BELONGING}"
            ) from error
