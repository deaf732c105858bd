"""The tensors in a model's files: safetensors, torch's pickles or GGUF, whole or sharded."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from graft_common.errors import LaunchError, RefusalError, first_line
from graft_common.files import refuse_lfs_pointer
from graft_common.weight_files import GGUF_LINK, INDEXES, weight_files

# Names that early BERT checkpoints and multimodal ones use, and today's.
RENAMED = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "language_model.lm_head": "lm_head",
}
BELONGING = "Check that config.json belongs to these weights."
MAX_BYTES_A_HANDLE = 128 * 2**20


class TensorFiles:
    """Tensors are mapped from their files, so loading holds no second copy. Each is accounted for."""

    def __init__(self, folder: Path, modernize_names: bool = True) -> None:
        for index in INDEXES.values():
            refuse_lfs_pointer(folder / index)
        try:
            names = weight_files([file.name for file in folder.iterdir()], folder)
        except LaunchError as error:
            raise RefusalError(str(error)) from None
        if not names:
            raise RefusalError("The model has no weights. Save it with transformers' save_pretrained.")
        self._readers: dict[str, Callable[[], Tensor]] = {}
        self._safetensors = _Safetensors()
        if names[0].endswith(GGUF_LINK):
            # `make gpu-report` runs on machines without the gguf package.
            from graft_server.weights.gguf_tensors import gguf_listing

            self._readers, names = dict(gguf_listing([(folder / name).resolve() for name in names])), []
        for name in names:
            refuse_lfs_pointer(folder / name)
            listing = self._safetensors.listing if name.endswith(".safetensors") else _pickled
            readers = {
                _modern_name(key) if modernize_names else key: reader
                for key, reader in listing(folder / name)
            }
            for key in sorted(readers.keys() & self._readers.keys()):
                if not _same(readers[key](), self._readers[key]()):
                    raise RefusalError(
                        f"{name} and another file hold different values of {key}. "
                        "Keep one set of weights in the folder."
                    )
            self._readers |= readers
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
        self._safetensors.close()
        unused = sorted(name for name in self._unread if not re.search(harmless, name))
        if unused:
            raise RefusalError(
                f"The checkpoint has {len(unused)} tensors that this architecture does not use, such as "
                f"{unused[0]}. {BELONGING}"
            )


def lacking(name: str) -> RefusalError:
    return RefusalError(f"The checkpoint lacks {name}. {BELONGING}")


class _Safetensors:
    """Keeps the last file open, since a header with thousands of experts is slow to read.

    What was read through a handle stays resident while it lives, so it is replaced now and then.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: Path | None = None
        self._handle: Any = None
        self._bytes_read = 0

    def listing(self, file: Path) -> Iterator[tuple[str, Callable[[], Tensor]]]:
        try:
            with safe_open(file, "pt") as tensors:
                return ((key, partial(self._read, file, key)) for key in tensors.offset_keys())
        except (OSError, SafetensorError) as error:
            raise RefusalError(f"{file} cannot be read ({first_line(error)}). Download it again.") from error

    def close(self) -> None:
        self._file = self._handle = None

    def _read(self, file: Path, key: str) -> Tensor:
        with self._lock:
            if file != self._file:
                self._file, self._handle, self._bytes_read = file, safe_open(file, "pt"), 0
            tensor: Tensor = self._handle.get_tensor(key)
            self._bytes_read += tensor.nbytes
            if self._bytes_read > MAX_BYTES_A_HANDLE:
                self.close()
            return tensor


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


def _same(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)


def _modern_name(key: str) -> str:
    for old, new in RENAMED.items():
        key = key.replace(old, new)
    return key
