"""The metadata and the list of tensors that a GGUF file starts with.

The `gguf` package's reader needs the whole file, and takes seconds for a large vocabulary. This one reads a
stream, so a model on the Hub can be planned or refused before it is downloaded.
"""

import io
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from graft_common.errors import RefusalError
from graft_common.files import refuse_lfs_pointer

MAGIC = b"GGUF"
VERSIONS = (2, 3)
FLOAT_TYPES = ("F32", "F16", "BF16")
QUANTIZED_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")
# A damaged count must not exhaust the memory. The largest vocabularies take under 20 MB.
MAX_HEADER_BYTES = 2**27
NUMBER_FORMATS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
# Llama 3's RoPE scaling is a tensor, which belongs to the config.
ROPE_FACTORS = "rope_freqs.weight"


@dataclass(frozen=True)
class TensorInfo:
    type: str
    # In torch's order.
    shape: tuple[int, ...]
    # From the start of the file.
    offset: int

    @property
    def nbytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.type]]
        return math.prod(self.shape) // weights * size


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_file_header(file: Path) -> Header:
    refuse_lfs_pointer(file)
    try:
        with file.open("rb") as opened:
            header = read_header(opened.read, file.name)
            _require_whole(opened, header, file.name)
    except OSError as error:
        raise RefusalError(f"{file} cannot be read ({error.strerror}). Check its path and rights.") from None
    return header


def _require_whole(opened: IO[bytes], header: Header, name: str) -> None:
    size = opened.seek(0, io.SEEK_END)
    needed = max((each.offset + each.nbytes for each in header.tensors.values()), default=0)
    if size < needed:
        raise RefusalError(
            f"{name} is cut off: it has {size:,} bytes, and needs {needed:,}. Download it again."
        )
    # Some downloaders reserve the full size first. Norms are small, lie all over the file, and are not zero.
    for tensor_name, tensor in header.tensors.items():
        if tensor_name.endswith("_norm.weight"):
            opened.seek(tensor.offset)
            if not any(opened.read(tensor.nbytes)):
                raise RefusalError(
                    f"{name} has only zeros for {tensor_name}, as an unfinished download does. Let the "
                    "download finish, or download it again."
                )


def read_header(read: Callable[[int], bytes], name: str) -> Header:
    """`read` returns so many bytes, or fewer at the file's end."""
    if not (start := read(len(MAGIC))):
        raise RefusalError(f"{name} is empty. Download it again.")
    if start != MAGIC:
        raise RefusalError(
            f"{name} is not a GGUF file. Download it again, or if it is of another format, name its folder."
        )
    try:
        return _Parser(read, name).header()
    except (ValueError, LookupError, TypeError, ZeroDivisionError, RecursionError):
        raise RefusalError(f"The header of {name} is damaged. Download it again.") from None


class _Parser:
    def __init__(self, read: Callable[[int], bytes], name: str) -> None:
        self._read = read
        self._name = name
        self._position = len(MAGIC)

    def header(self) -> Header:
        version, tensor_count, key_count = self._numbers("IQQ")
        if version not in VERSIONS:
            what = "is big-endian" if version % 2**16 == 0 else f"has GGUF version {version}"
            raise RefusalError(f"{self._name} {what}. Use a little-endian file of version 2 or 3.")
        metadata = {self._string(): self._value(*self._numbers("I")) for _ in range(key_count)}
        listed = [self._tensor() for _ in range(tensor_count)]
        start = self._position + -self._position % metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        return Header(
            metadata, {name: TensorInfo(kind, shape, start + at) for name, kind, shape, at in listed}
        )

    def _tensor(self) -> tuple[str, str, tuple[int, ...], int]:
        name, (dimensions,) = self._string(), self._numbers("I")
        shape, (number, offset) = self._numbers(f"{dimensions}Q")[::-1], self._numbers("IQ")
        kind = next((each.name for each in GGMLQuantizationType if each == number), f"type {number}")
        if kind not in FLOAT_TYPES + QUANTIZED_TYPES:
            raise RefusalError(
                f"{self._name} holds {name} in {kind}, which is not served. Use a file in Q4_K_M, or another "
                f"that has only these types: {', '.join(QUANTIZED_TYPES + FLOAT_TYPES)}."
            )
        if shape[-1] % GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0] or not all(shape):
            raise ValueError(shape)
        return name, kind, shape, offset

    def _value(self, kind: GGUFValueType) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._numbers(NUMBER_FORMATS[kind])[0]
        kind, count = self._numbers("IQ")
        if count > MAX_HEADER_BYTES:
            raise ValueError(count)
        if kind in NUMBER_FORMATS:
            return list(self._numbers(f"{count}{NUMBER_FORMATS[kind]}"))
        return [self._value(kind) for _ in range(count)]

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _numbers(self, formats: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{formats}", self._bytes(struct.calcsize(f"<{formats}")))

    def _bytes(self, count: int) -> bytes:
        self._position += count
        if self._position > MAX_HEADER_BYTES:
            raise ValueError(count)
        if len(data := self._read(count)) < count:
            raise RefusalError(f"{self._name} is cut off within its header. Download it again.")
        return data
