"""The few packed layouts to which every quantized format is reduced."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

Kind: TypeAlias = Literal["int4", "int8", "fp8", "nf4", "fp4"]

BITS: dict[Kind, int] = {"int4": 4, "int8": 8, "fp8": 8, "nf4": 4, "fp4": 4}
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

# What each code stands for, in float32.
CODE_VALUES: dict[Kind, Tensor] = {
    "int4": torch.arange(16.0),
    "int8": torch.arange(256.0),
    "fp8": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float(),
    "nf4": torch.tensor(_NF4),
    "fp4": torch.cat([_FP4, -_FP4]),
}


@dataclass(frozen=True)
class Quantized:
    """An [outputs, inputs] matrix whose weights are scale * (the code's value - zero)."""

    kind: Kind
    # uint8 [outputs, bytes]. Of two 4-bit codes in a byte, the even column has the low half.
    codes: Tensor
    # float32 [outputs, groups], for equal runs of the stored columns.
    scales: Tensor
    # uint8 [outputs, groups]. The integer kinds have them, and the others do not.
    zeros: Tensor | None
    inputs: int
    # int32: the input of each stored column, or None if they come in order. A stored column whose
    # input is `inputs` or more is padding, which must meet a zero.
    order: Tensor | None = None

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
        parts = (self.codes, self.scales, self.zeros, self.order)
        return sum(each.nbytes for each in parts if each is not None)

    def to(self, device: torch.device) -> "Quantized":
        """A copy that shares no memory with this one."""
        zeros, order = (
            None if each is None else each.to(device, copy=True) for each in (self.zeros, self.order)
        )
        codes, scales = self.codes.to(device, copy=True), self.scales.to(device, copy=True)
        return Quantized(self.kind, codes, scales, zeros, self.inputs, order)

    def dense(self) -> Tensor:
        """In float32."""
        codes = (
            self.codes if BITS[self.kind] == 8 else torch.stack([self.codes & 15, self.codes >> 4], dim=-1)
        )
        values = CODE_VALUES[self.kind].to(codes.device)[codes.int()].view(*self.scales.shape, -1)
        if self.zeros is not None:
            values -= self.zeros[..., None]
        stored = values.mul_(self.scales[..., None]).flatten(1)
        return (
            stored[:, : self.inputs] if self.order is None else stored[:, self.order.argsort()[: self.inputs]]
        )
