"""GGUF's blocks of 32 or 256 weights, each of which fits one of the integer kinds exactly."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graft_server.kernels.quantized import GROUP_UNIT, QuantType
from graft_server.weights.quantization.format import StoredMatrix
from graft_server.weights.quantization.unpacked import UnpackedMatrix, groups_of

# So many weights are decoded at once, which keeps every pass over them in the CPU's cache.
CHUNK = 2**19
EACH_BYTE = 0x0101010101010101
# For each byte, its bits as the fifth bits of eight codes.
FIFTH_BITS = ((torch.arange(256)[:, None] >> torch.arange(8) & 1) << 4).byte().view(torch.int64).flatten()


class Decoded(NamedTuple):
    """For each block: its codes, its scale, any minimum, and any multipliers as [groups, 2]."""

    codes: Tensor
    scales: Tensor
    mins: Tensor | None = None
    multipliers: Tensor | None = None


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _fields(octets: Tensor, bits: int, run: int) -> Tensor:
    """Each run of bytes holds its first codes in their lowest bits, the next codes above those, and so on."""
    # Shifting eight bytes at a time is several times faster.
    words = octets.clone(memory_format=torch.contiguous_format).view(torch.int64)
    fields = [words >> shift & (2**bits - 1) * EACH_BYTE for shift in range(0, 8, bits)]
    runs = torch.stack([each.unflatten(1, (-1, run // 8)) for each in fields], dim=2)
    return runs.flatten(1).view(torch.uint8)


def _times(blocks: Tensor, scale: int, minimum: int) -> Tensor:
    return blocks.new_tensor([scale, minimum]).expand(len(blocks), 1, 2)


def _five_bits(octets: Tensor) -> Tensor:
    return _fields(octets[:, 4:], 4, 16) | FIFTH_BITS.take(octets[:, :4].long()).view(torch.uint8)


def _six_bit_multipliers(blocks: Tensor) -> Tensor:
    """Four groups have the low bits of eight bytes. The other four have the top bits and a nibble each."""
    first, nibbles = blocks[:, 4:12], torch.cat([blocks[:, 12:16] & 15, blocks[:, 12:16] >> 4], dim=1)
    halves = [each.unflatten(1, (2, 4)) for each in (first & 63, nibbles | first >> 6 << 4)]
    return torch.cat(halves, dim=2).mT


def _q8_0(blocks: Tensor) -> Decoded:
    return Decoded(blocks[:, 2:] ^ 128, _half(blocks, 0))


def _q4_0(blocks: Tensor) -> Decoded:
    return Decoded(_fields(blocks[:, 2:], 4, 16), _half(blocks, 0))


def _q4_1(blocks: Tensor) -> Decoded:
    return Decoded(_fields(blocks[:, 4:], 4, 16), _half(blocks, 0), -_half(blocks, 2), _times(blocks, 1, 1))


def _q5_0(blocks: Tensor) -> Decoded:
    return Decoded(_five_bits(blocks[:, 2:]), _half(blocks, 0), _half(blocks, 0), _times(blocks, 1, 16))


def _q5_1(blocks: Tensor) -> Decoded:
    return Decoded(_five_bits(blocks[:, 4:]), _half(blocks, 0), -_half(blocks, 2), _times(blocks, 1, 1))


def _q4_k(blocks: Tensor) -> Decoded:
    codes = _fields(blocks[:, 16:], 4, 32)
    return Decoded(codes, _half(blocks, 0), _half(blocks, 2), _six_bit_multipliers(blocks))


def _q5_k(blocks: Tensor) -> Decoded:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) * 16
    return Decoded(codes, _half(blocks, 0), _half(blocks, 2), _six_bit_multipliers(blocks))


def _q6_k(blocks: Tensor) -> Decoded:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) * 16
    return Decoded(codes, _half(blocks, 208), None, blocks[:, 192:208].unflatten(1, (-1, 2)))


class BlockType(NamedTuple):
    kind: QuantType
    weights: int
    file_bytes: int
    # In the native kernels' panels.
    packed_bytes: int
    decode: Callable[[Tensor], Decoded]


BLOCK_TYPES = {
    "Q8_0": BlockType("q8", 32, 34, 34, _q8_0),
    "Q4_0": BlockType("q4", 32, 18, 18, _q4_0),
    "Q4_1": BlockType("q4k", 32, 20, 22, _q4_1),
    "Q5_0": BlockType("q5k", 32, 22, 26, _q5_0),
    "Q5_1": BlockType("q5k", 32, 24, 26, _q5_1),
    "Q4_K": BlockType("q4k", 256, 144, 148, _q4_k),
    "Q5_K": BlockType("q5k", 256, 176, 180, _q5_k),
    "Q6_K": BlockType("q6k", 256, 210, 210, _q6_k),
}


def unpack_blocks(block_type: BlockType, rows: Tensor) -> UnpackedMatrix:
    """From each row's bytes."""
    blocks, groups = rows.reshape(-1, block_type.file_bytes), block_type.weights // GROUP_UNIT
    chunks = [block_type.decode(each) for each in blocks.split(CHUNK // block_type.weights)]
    codes, scales, mins, multipliers = (
        None if each[0] is None else torch.cat(each) for each in zip(*chunks, strict=True)
    )
    assert codes is not None and scales is not None

    def for_each_group(values: Tensor) -> Tensor:
        return values.expand(-1, groups).reshape(len(rows), -1)

    return UnpackedMatrix(
        block_type.kind,
        codes.view(len(rows), -1),
        for_each_group(scales),
        None,
        groups_of(GROUP_UNIT, codes.numel() // len(rows)),
        None if mins is None else for_each_group(mins),
        None if multipliers is None else multipliers.reshape(len(rows), -1, 2).view(torch.int8),
    )


@dataclass(frozen=True)
class Gguf:
    name: str
    # How many the file has in each quantized type.
    parameters: Mapping[str, int]

    @staticmethod
    def parse(stated: dict[str, Any]) -> "Gguf":
        return Gguf(f"GGUF {stated['file_type']}", dict(stated["parameters"]))

    @property
    def layout(self) -> tuple[QuantType, int | None]:
        return BLOCK_TYPES[max(self.parameters, key=self.parameters.__getitem__)].kind, GROUP_UNIT

    @property
    def packed_bytes(self) -> int:
        return sum(
            count // BLOCK_TYPES[name].weights * BLOCK_TYPES[name].packed_bytes
            for name, count in self.parameters.items()
        )

    def holds(self, stored: StoredMatrix) -> bool:
        return any(stored.name(f".{name}") in stored.files for name in self.parameters)

    def read(self, stored: StoredMatrix) -> UnpackedMatrix:
        name = next(name for name in self.parameters if stored.name(f".{name}") in stored.files)
        block_type, (outputs, inputs) = BLOCK_TYPES[name], stored.shape
        stored.require(inputs % block_type.weights == 0, stored.name(f".{name}"))
        shape = outputs, inputs // block_type.weights * block_type.file_bytes
        return unpack_blocks(block_type, stored.read(stored.name(f".{name}"), torch.uint8, shape))
