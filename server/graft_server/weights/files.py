"""The tensors in a model's files: safetensors or torch's pickles, whole or sharded."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from graft_launcher.errors import LaunchError
from graft_launcher.store.weight_files import weight_files
from graft_server.errors import RefusalError, first_line

# Names that early BERT checkpoints and multimodal ones use, and today's.
RENAMED = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "language_model.lm_head": "lm_head",
}
BELONGING = "Check that config.json belongs to these weights."


class TensorFiles:
    """Tensors are mapped from their files, so loading holds no second copy. Each is accounted for."""

    def __init__(self, folder: Path) -> None:
        try:
            names = weight_files([file.name for file in folder.iterdir()], folder)
        except LaunchError as error:
            raise RefusalError(str(error)) from None
        if not names:
            raise RefusalError("The model has no weights. Save it with transformers' save_pretrained.")
        self._readers: dict[str, Callable[[], Tensor]] = {}
        for name in names:
            listing = _safetensors if name.endswith(".safetensors") else _pickled
            self._readers |= {_modern_name(key): reader for key, reader in listing(folder / name)}
        self._unread = set(self._readers)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def read(self, name: str) -> Tensor:
        if name not in self:
            raise lacking(name)
        self._unread.discard(name)
        return self._readers[name]()

    def floats(self, name: str, shape: Sequence[int]) -> Tensor:
        tensor = self.read(name)
        if list(tensor.shape) != list(shape) or not tensor.is_floating_point() or tensor.itemsize < 2:
            raise RefusalError(
                f"The checkpoint's {name} is {tensor.dtype} {list(tensor.shape)}, but config.json "
                f"implies floats of shape {list(shape)}. {BELONGING}"
            )
        return tensor

    def excuse_zeros(self, name: str) -> None:
        """It need not be read, if it is there and holds only zeros."""
        if name in self._unread and not self._readers[name]().any():
            self._unread.discard(name)

    def require_all_read(self, harmless: str) -> None:
        """A tensor that nothing read is a part of the model that would be left out in silence."""
        unused = sorted(name for name in self._unread if not re.search(harmless, name))
        if unused:
            raise RefusalError(
                f"The checkpoint has {len(unused)} tensors that this architecture does not use, such as "
                f"{unused[0]}. {BELONGING}"
            )


def lacking(name: str) -> RefusalError:
    return RefusalError(f"The checkpoint lacks {name}. {BELONGING}")


def _safetensors(file: Path) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    def read(key: str) -> Tensor:
        # Opened anew, so that the file is mapped only while a tensor from it lives.
        with safe_open(file, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(key)
        return tensor

    try:
        with safe_open(file, "pt") as tensors:
            return ((key, partial(read, key)) for key in tensors.offset_keys())
    except (OSError, SafetensorError) as error:
        raise RefusalError(f"{file} cannot be read ({first_line(error)}). Download it again.") from error


def _pickled(file: Path) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise RefusalError(
            f"{file} is cut off, holds more than tensors, or is from before torch 1.6, which cannot be read "
            "safely. Download it again, or convert it to safetensors."
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
        raise RefusalError(
            f"{file} holds more than named tensors. Save it with transformers' save_pretrained."
        )
    return ((str(key), tensor.detach) for key, tensor in tensors.items())


def _modern_name(key: str) -> str:
    for old, new in RENAMED.items():
        key = key.replace(old, new)
    return key
