"""The few packed layouts to which every quantized format is reduced."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

QuantType: TypeAlias = Literal[
    "int4", "int8", "fp8", "nf4", "fp4", "mxfp4", "hqq4", "hqq3", "hqq2", "q8", "q4", "q4k", "q5k", "q6k"
]

HQQ_KINDS: dict[QuantType, int] = {"hqq4": 4, "hqq3": 3, "hqq2": 2}
SYMMETRIC_KINDS: dict[QuantType, int] = {"q8": 8, "q4": 4}
# GGUF's K-quants. A group's scale is shared by its super-block, and each group has two small multipliers. In
# q6k they scale the group's halves. In the others, the first multiplies the scale and the second the minimum.
K_KINDS: dict[QuantType, int] = {"q4k": 4, "q5k": 5, "q6k": 6}
# These are multiplied as integers, by inputs that are rounded to 8 bits in the same groups. A group has
# GROUP_UNIT columns, and its scale is a float16's value.
INTEGER_KINDS = SYMMETRIC_KINDS | K_KINDS
BITS: dict[QuantType, int] = {
    "int4": 4,
    "int8": 8,
    "fp8": 8,
    "nf4": 4,
    "fp4": 4,
    "mxfp4": 4,
    **HQQ_KINDS,
    # The native kernels narrow 5 and 6 bits as they pack them.
    **{kind: 4 if bits == 4 else 8 for kind, bits in INTEGER_KINDS.items()},
}
# Of the kinds whose groups have zeros of their own.
ZERO_TYPES: dict[QuantType, torch.dtype] = {
    "int4": torch.uint8,
    "int8": torch.uint8,
    **dict.fromkeys(HQQ_KINDS, torch.float32),
}
# A group is a multiple of this many columns.
GROUP_UNIT = 32

# The quantiles of a normal distribution that the QLoRA paper defines.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)
_FP4 = torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
# E2M1, as shares of its largest value.
E2M1_LARGEST = 6
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]) / E2M1_LARGEST

# What each code stands for, in float32.
CODE_VALUES: dict[QuantType, Tensor] = {
    **{kind: torch.arange(2.0 ** BITS[kind]) for kind in ZERO_TYPES},
    **{kind: torch.arange(2.0**bits) - 2 ** (bits - 1) for kind, bits in SYMMETRIC_KINDS.items()},
    "q4k": torch.arange(16.0),
    "q5k": torch.arange(32.0),
    "q6k": torch.arange(64.0) - 32,
    "fp8": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float(),
    "nf4": torch.tensor(_NF4),
    "fp4": torch.cat([_FP4, -_FP4]),
    "mxfp4": torch.cat([_E2M1, -_E2M1]),
}


@dataclass(frozen=True)
class Quantized:
    """An [outputs, inputs] matrix whose weights are scale * (the code's value - zero) - minimum."""

    kind: QuantType
    # uint8 [outputs, bytes]. A row is one stream of bits, with the lowest first.
    codes: Tensor
    # float32 [outputs, groups], for equal runs of the stored columns.
    scales: Tensor
    # [outputs, groups], as in `ZERO_TYPES`.
    zeros: Tensor | None
    inputs: int
    # int32: the input of each stored column, or None if they come in order. A stored column whose
    # input is `inputs` or more is padding, which must meet a zero.
    order: Tensor | None = None
    # Of the `K_KINDS`: float32 [outputs, groups] except in q6k, and int8 [outputs, groups, 2].
    mins: Tensor | None = None
    multipliers: Tensor | None = None

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def columns(self) -> int:
        """As stored, with the padding."""
        return self.codes.shape[1] * 8 // BITS[self.kind]

    @property
    def group_size(self) -> int:
        return self.columns // self.scales.shape[1]

    @property
    def nbytes(self) -> int:
        parts = (self.codes, self.scales, self.zeros, self.order, self.mins, self.multipliers)
        return sum(each.nbytes for each in parts if each is not None)

    def to(self, device: torch.device) -> "Quantized":
        """A copy that shares no memory with this one."""
        order = None if self.order is None else self.order.to(device, copy=True)
        return replace(self._with_rows(lambda each: each.to(device, copy=True)), order=order)

    def rows(self, which: Tensor) -> "Quantized":
        return self._with_rows(lambda each: each[which])

    def _with_rows(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        zeros, mins, multipliers = (
            None if each is None else change(each) for each in (self.zeros, self.mins, self.multipliers)
        )
        codes, scales = change(self.codes), change(self.scales)
        return Quantized(self.kind, codes, scales, zeros, self.inputs, self.order, mins, multipliers)

    def dequantize(self) -> Tensor:
        """In float32."""
        codes = unpack(self.codes, BITS[self.kind], self.columns)
        values = CODE_VALUES[self.kind].to(codes.device)[codes.int()].view(*self.scales.shape, -1)
        if self.zeros is not None:
            values -= self.zeros[..., None]
        values *= self.scales[..., None]
        if self.multipliers is not None and self.mins is not None:
            values.mul_(self.multipliers[..., :1]).sub_(self.mins[..., None] * self.multipliers[..., 1:])
        elif self.multipliers is not None:
            values.unflatten(2, (2, -1)).mul_(self.multipliers[..., None])
        stored = values.flatten(1)
        return (
            stored[:, : self.inputs] if self.order is None else stored[:, self.order.argsort()[: self.inputs]]
        )


def pack(codes: Tensor, bits: int) -> Tensor:
    """From a code in each byte to a stream of bits for each row, whose length is a multiple of 8."""
    if bits == 8:
        return codes
    if bits == 4:
        pairs = codes.contiguous().view(torch.int16)
        return (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)
    eights = codes.reshape(len(codes), -1, 8)
    octets = codes.new_zeros(*eights.shape[:2], bits)
    for field in range(8):
        octet, shift = divmod(field * bits, 8)
        octets[..., octet] |= eights[..., field] << shift
        if shift + bits > 8:
            octets[..., octet + 1] |= eights[..., field] >> 8 - shift
    return octets.flatten(1)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first fields of each row, which is one stream of bits with the lowest first."""
    octets = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        fields = [octets >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
        return torch.stack(fields, dim=-1).flatten(1)[:, :count]
    starts, octets = torch.arange(count, device=words.device) * bits, pad(octets, (0, 1)).short()
    pairs = octets[:, starts // 8] | octets[:, starts // 8 + 1] << 8
    return (pairs >> (starts % 8).short()).bitwise_and(2**bits - 1).to(torch.uint8)
