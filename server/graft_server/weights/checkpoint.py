"""Reads slices of a model's safetensors files, and accounts for every tensor in them."""

import re
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from graft_server.errors import RefusalError, first_line
from graft_server.weights.json_files import read_json
from graft_server.weights.layout import Slice, Spelling, bias_name

FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
# Files that repositories hold beside the weights.
COPIES = ("consolidated", "adapter_")


class Checkpoint:
    """A file is mapped only while a tensor from it lives, so loading holds no second copy."""

    def __init__(self, folder: Path) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        for file in _weight_files(folder):
            try:
                with safe_open(file, "pt") as tensors:
                    self._places |= {_modern_name(key): (file, key) for key in tensors.offset_keys()}
            except (OSError, SafetensorError) as error:
                raise RefusalError(
                    f"{file} cannot be read ({first_line(error)}). Download it again."
                ) from error
        self._unread = set(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(
        self, name: str, shape: tuple[int, ...], index: tuple[int | slice, ...] = (slice(None),)
    ) -> Tensor:
        file, key = self._places[self._present([name])]
        self._unread.discard(name)
        with safe_open(file, "pt") as tensors:
            stored = tensors.get_slice(key)
            if tuple(stored.get_shape()) != shape or stored.get_dtype() not in FLOAT_TYPES:
                raise RefusalError(
                    f"The checkpoint's {name} is {stored.get_dtype()} {stored.get_shape()}, but config.json "
                    f"implies floats of shape {list(shape)}. Use weights and a config that belong together."
                )
            tensor: Tensor = stored[index]
        return tensor

    def matrix(self, part: Slice) -> Tensor:
        spelling = self.spelling(part)
        expert = () if spelling.expert is None else (spelling.expert,)
        return self.read(spelling.parameter, spelling.shape, (*expert, *part.index(spelling)))

    def bias(self, part: Slice) -> Tensor:
        spelling = self.spelling(part)
        return self.read(bias_name(spelling.parameter), spelling.shape[:1], part.index(spelling)[:1])

    def vector(self, modules: Sequence[str], parameter: str, size: int) -> Tensor:
        return self.read(self._present([f"{module}.{parameter}" for module in modules]), (size,))

    def spelling(self, part: Slice) -> Spelling:
        spellings = {spelling.parameter: spelling for spelling in part.spellings}
        return spellings[self._present(list(spellings))]

    def require_all_read(self, harmless: str) -> None:
        """A tensor that nothing read is a part of the model that would be left out in silence."""
        unused = sorted(name for name in self._unread if not re.search(harmless, name))
        if unused:
            raise RefusalError(
                f"The checkpoint has {len(unused)} tensors that this architecture does not use, such as "
                f"{unused[0]}. Check that config.json belongs to these weights."
            )

    def _present(self, names: Sequence[str]) -> str:
        for name in names:
            if name in self._places:
                return name
        raise RefusalError(
            f"The checkpoint lacks {names[0]}. Check that config.json belongs to these weights."
        )


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
    if loose := [file for file in sorted(folder.glob("*.safetensors")) if not file.name.startswith(COPIES)]:
        return loose
    raise RefusalError("The model has no safetensors weights. Save it with transformers' save_pretrained.")


def _modern_name(key: str) -> str:
    """Early BERT checkpoints keep TensorFlow's names for a norm's parameters."""
    return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
