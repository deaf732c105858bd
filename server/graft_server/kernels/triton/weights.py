"""A projection's matrices on the device, alone or stacked as experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from graft_common.errors import RefusalError
from graft_server.kernels.quantized import BITS, CODE_VALUES, INTEGER_KINDS, Quantized, QuantType
from graft_server.kernels.triton.tiles import MAX_EXPERTS

# At once, which bounds the float32 copy.
DEQUANTIZED_ROWS = 4096


@dataclass(frozen=True)
class Matrices:
    """What one launch multiplies by. `Quantized` explains the fields, which here lead with the expert."""

    # "dense", or the kind of its codes.
    kind: str
    values: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None
    code_values: Tensor | None = None
    group_size: int = 0

    def __post_init__(self) -> None:
        # A tile reads one group of many outputs, so those lie side by side. Bytes could not be loaded ahead.
        for name in ("scales", "zeros"):
            if (tensor := getattr(self, name)) is not None:
                object.__setattr__(self, name, tensor.float().mT.contiguous().mT)

    def of_expert(self, expert: int) -> "Matrices":
        scales, zeros, order = (
            None if each is None else each[expert : expert + 1]
            for each in (self.scales, self.zeros, self.order)
        )
        return replace(self, values=self.values[expert : expert + 1], scales=scales, zeros=zeros, order=order)

    def as_quantized(self, inputs: int) -> Quantized:
        """The first expert's."""
        assert self.scales is not None
        zeros, order = (None if each is None else each[0] for each in (self.zeros, self.order))
        return Quantized(cast(QuantType, self.kind), self.values[0], self.scales[0], zeros, inputs, order)

    @property
    def outputs(self) -> int:
        return self.values.shape[1]

    @property
    def columns(self) -> int:
        return self.values.shape[2] if self.scales is None else self.scales.shape[2] * self.group_size


@dataclass(frozen=True)
class DeviceWeight:
    # Side by side. There are several only where slices are quantized in different ways.
    parts: list[Matrices]
    # float32 [experts, outputs].
    bias: Tensor | None
    widths: list[int]
    inputs: int
    # Of the first expert; the others' follow.
    module_id: int
    experts: int = 1

    def of_expert(self, expert: int) -> "DeviceWeight":
        bias = None if self.bias is None else self.bias[expert : expert + 1]
        parts = [part.of_expert(expert) for part in self.parts]
        return DeviceWeight(parts, bias, self.widths, self.inputs, self.module_id + expert)

    @property
    def module_mask(self) -> int:
        """With a bit for each."""
        return ((1 << self.experts) - 1) << self.module_id

    @property
    def nbytes(self) -> int:
        tensors = (each for part in self.parts for each in (part.values, part.scales, part.zeros, part.order))
        return sum(each.nbytes for each in tensors if each is not None)


def pack(
    slices: Sequence[Tensor | Quantized],
    bias: Tensor | None,
    module_id: int,
    dtype: torch.dtype,
    device: torch.device,
) -> DeviceWeight:
    slices = list(map(_weight_only, slices))

    def joined(tensors: Sequence[Tensor | None]) -> Tensor | None:
        present = [each.to(device) for each in tensors if each is not None]
        return torch.cat(present)[None] if present else None

    parts = []
    for _, run in groupby(slices, key=_layout):
        alike = list(run)
        quantized = [each for each in alike if isinstance(each, Quantized)]
        values = joined([each.codes if isinstance(each, Quantized) else each.to(dtype) for each in alike])
        assert values is not None
        if not quantized:
            parts.append(Matrices("dense", values))
            continue
        first = quantized[0]
        scales, zeros = (
            joined([each.scales for each in quantized]),
            joined([each.zeros for each in quantized]),
        )
        table = CODE_VALUES[first.kind].to(device)
        parts.append(
            Matrices(first.kind, values, scales, zeros, joined([first.order]), table, first.group_size)
        )
    inputs = slices[0].shape[1] if isinstance(slices[0], Tensor) else slices[0].inputs
    return DeviceWeight(
        parts, joined([None if bias is None else bias.float()]), list(map(len, slices)), inputs, module_id
    )


def stack(experts: Sequence[DeviceWeight]) -> DeviceWeight:
    first = experts[0]
    if len(experts) > MAX_EXPERTS:
        raise RefusalError(f"The triton back end takes {MAX_EXPERTS} experts. Use --kernels reference.")
    assert [each.module_id for each in experts] == list(
        range(first.module_id, first.module_id + len(experts))
    )
    if any(len(each.parts) != len(first.parts) for each in experts):
        experts = [replace(each, parts=_by_slice(each)) for each in experts]
    parts = [_stack(alike) for alike in zip(*(each.parts for each in experts), strict=True)]
    biases = [each.bias for each in experts if each.bias is not None]
    return DeviceWeight(
        parts,
        torch.cat(biases) if biases else None,
        first.widths,
        first.inputs,
        first.module_id,
        len(experts),
    )


def _weight_only(matrix: Tensor | Quantized) -> Tensor | Quantized:
    """No kernel here multiplies integers, so those kinds become others that have the same weights."""
    if isinstance(matrix, Tensor) or matrix.kind not in INTEGER_KINDS:
        return matrix
    if matrix.multipliers is None:
        zeros = torch.full_like(matrix.scales, 2 ** (BITS[matrix.kind] - 1), dtype=torch.uint8)
        return replace(matrix, kind="int8" if matrix.kind == "q8" else "int4", zeros=zeros)
    if matrix.kind != "q4k" or matrix.mins is None:
        return matrix.dequantize()
    scales, mins = matrix.scales * matrix.multipliers[..., 0], matrix.mins * matrix.multipliers[..., 1]
    # A group without a scale is its minimum alone, which a scale too small to matter still expresses.
    scales = torch.where(scales == 0, 2.0**-60, scales)
    return Quantized("hqq4", matrix.codes, scales, mins / scales, matrix.inputs, matrix.order)


def dense_rows(table: DeviceWeight, dtype: torch.dtype) -> Tensor:
    """The lookup kernel reads no codes, so a quantized embedding needs a copy."""
    (part,) = table.parts
    if part.scales is None:
        return part.values[0]
    return dequantize_in_torch(part, table.inputs, dtype)


def dequantize_in_torch(part: Matrices, inputs: int, dtype: torch.dtype) -> Tensor:
    packed = part.as_quantized(inputs)
    pieces = torch.arange(len(packed), device=part.values.device).split(DEQUANTIZED_ROWS)
    return torch.cat([packed.rows(each).dequantize().to(dtype) for each in pieces])


def _layout(matrix: Tensor | Quantized) -> object:
    if isinstance(matrix, Tensor):
        return None
    return matrix.kind, matrix.columns, matrix.group_size, matrix.order is None or matrix.order.tolist()


def _by_slice(weight: DeviceWeight) -> list[Matrices]:
    """Splits a pair of slices that could be joined in this expert and not in another."""
    if len(weight.parts) > 1:
        return weight.parts
    (whole,) = weight.parts
    pieces = (
        [None] * len(weight.widths) if each is None else torch.split(each, weight.widths, 1)
        for each in (whole.scales, whole.zeros)
    )
    return [
        replace(whole, values=values, scales=scales, zeros=zeros)
        for values, scales, zeros in zip(torch.split(whole.values, weight.widths, 1), *pieces, strict=True)
    ]


def _stack(experts: Sequence[Matrices]) -> Matrices:
    first = experts[0]
    if any((each.kind, each.group_size) != (first.kind, first.group_size) for each in experts):
        raise RefusalError("A layer's experts are quantized in different ways. Use --kernels reference.")

    def stacked(tensors: Sequence[Tensor | None], filler: int = 0) -> Tensor | None:
        """With activation order, each expert may have its own amount of padding."""
        present = [each for each in tensors if each is not None]
        width = max((each.shape[-1] for each in present), default=0)
        padded = [pad(each, (0, width - each.shape[-1]), value=filler) for each in present]
        return torch.cat(padded) if padded else None

    orders = [each.order for each in experts]
    if any(order is not None for order in orders):
        device = first.values.device
        in_order = (torch.arange(each.columns, dtype=torch.int32, device=device)[None] for each in experts)
        orders = [plain if order is None else order for order, plain in zip(orders, in_order, strict=True)]
    values = stacked([each.values for each in experts])
    assert values is not None
    return replace(
        first,
        values=values,
        scales=stacked([each.scales for each in experts]),
        zeros=stacked([each.zeros for each in experts]),
        order=stacked(orders, filler=2**31 - 1),
    )
