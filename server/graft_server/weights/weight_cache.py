"""Keeps what --quantize made of a model on disk, so that a later start only maps it."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from importlib.metadata import version
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from graft_common.errors import first_line
from graft_server.kernels.quantized import Quantized

logger = logging.getLogger(__name__)

# Raise it when a quantizer's result or `Quantized` changes.
FORMAT = 1
# The folder may hold other things, which are never touched.
PREFIX = "graft-weights-"
# A smaller matrix is quantized sooner than its file is opened.
MIN_WEIGHTS = 2**16
# The cache leaves this much of the disk to others.
SPARE_DISK_BYTES = 2**31


@dataclass(frozen=True)
class WeightCacheSettings:
    folder: Path
    max_bytes: int


class WeightCache:
    """A file for each matrix. Any may be missing or damaged, and several processes may share the folder."""

    def __init__(self, settings: WeightCacheSettings, model: Path) -> None:
        self._folder, self._max_bytes, self._used_bytes = settings.folder, settings.max_bytes, 0
        self._is_open, self._is_writable = settings.max_bytes > 0, True
        # No write to a file leaves its ctime as it was.
        files = {file: file.stat() for file in sorted(model.iterdir()) if file.is_file()}
        stamps = [
            (file.resolve(), each.st_size, each.st_mtime_ns, each.st_ctime_ns)
            for file, each in files.items()
            if file.suffix != ".json" or file.name.endswith(".index.json")
        ]
        self._model = repr((FORMAT, version("graft"), stamps))

    def quantized(self, recipe: object, weights: int, quantize: Callable[[], Quantized]) -> Quantized:
        """The text of `recipe` must say which part of the model it is, and how it is quantized."""
        if not self._is_open or weights < MIN_WEIGHTS:
            return quantize()
        file = self._folder / (PREFIX + hashlib.sha256(repr((self._model, recipe)).encode()).hexdigest())
        found = _read(file)
        matrix = quantize() if found is None else found
        self._used_bytes += matrix.nbytes
        if found is None and self._is_writable and self._used_bytes <= self._max_bytes:
            self._write(file, matrix)
        return matrix

    def close(self) -> None:
        """Removes the files that were used longest ago, until the rest fit."""
        if self._is_open and self._used_bytes:
            # Another shard may be doing the same.
            with contextlib.suppress(OSError):
                stats = {file: file.stat() for file in self._folder.glob(f"{PREFIX}*")}
                kept = 0
                for file in sorted(stats, key=lambda file: -stats[file].st_mtime_ns):
                    if (kept := kept + stats[file].st_size) > self._max_bytes:
                        file.unlink(missing_ok=True)
        self._is_open = False

    def _write(self, file: Path, matrix: Quantized) -> None:
        values = {field.name: getattr(matrix, field.name) for field in fields(matrix)}
        tensors = {name: each.contiguous() for name, each in values.items() if isinstance(each, Tensor)}
        rest = json.dumps({name: each for name, each in values.items() if name not in tensors})
        partial = file.with_suffix(f".{uuid.uuid4().hex}")
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if shutil.disk_usage(self._folder).free < matrix.nbytes + SPARE_DISK_BYTES:
                raise OSError("its disk is nearly full")
            save_file(tensors, partial, {"rest": rest, "checksum": _checksum(rest, tensors)})
            partial.replace(file)
        except (OSError, SafetensorError) as error:
            self._is_writable = False
            with contextlib.suppress(OSError):
                partial.unlink()
            logger.warning(
                "The weight cache %s cannot be written (%s), so the next start quantizes again. "
                "Name another folder with --weight-cache.",
                self._folder,
                first_line(error),
            )


def _read(file: Path) -> Quantized | None:
    try:
        with safe_open(file, "pt") as stored:
            notes = stored.metadata() or {}
            tensors = {name: stored.get_tensor(name) for name in stored.offset_keys()}
    except (OSError, SafetensorError):
        return None
    if notes.get("checksum") != _checksum(notes.get("rest", ""), tensors):
        return None
    with contextlib.suppress(OSError):
        os.utime(file)
    return Quantized(**json.loads(notes["rest"]) | tensors)


def _checksum(rest: str, tensors: Mapping[str, Tensor]) -> str:
    total = zlib.crc32(rest.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(
            tensor.numpy().data, zlib.crc32(repr((name, tensor.dtype, tensor.shape)).encode(), total)
        )
    return str(total)
