"""Number formats inside kernels. FP8 is done with integers, so that it needs no FP8 hardware."""

import torch
import triton
import triton.language as tl

MAX_FP8 = tl.constexpr(448.0)


def triton_type(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """An e4m3 byte has the bits of a float32 that is 2^120 times smaller, subnormals included."""
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) & ~0x780FFFFF
    return bits.to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """Rounds to the nearest, ties to even, and saturates."""
    size = tl.minimum(tl.abs(x), MAX_FP8)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # The last place of 2^14 is worth 2^-9, as is a subnormal's, so the sum does the rounding.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (sign | tl.where(size < 0.015625, subnormal, normal)).to(tl.uint8)
