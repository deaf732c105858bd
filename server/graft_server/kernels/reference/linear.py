"""Projections with LoRA, and the activations between them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from graft_server.kernels.interface import Activation, LoraWeights
from graft_server.kernels.quantized import GROUP_UNIT, INTEGER_KINDS, Quantized
from graft_server.kernels.reference.adapter import AdapterMasks


def float_matmul(x: Tensor, matrix: Tensor) -> Tensor:
    """Rounds x to the matrix's type. The result is float32, since it may lie outside float16's range."""
    x = x.to(matrix.dtype)
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, matrix.T, out_dtype=torch.float32)
    # A CPU has no product with a wider result. bfloat16 has float32's range, and is only rounded.
    if x.dtype == torch.float16:
        x, matrix = x.float(), matrix.float()
    return functional.linear(x, matrix).float()


@dataclass(frozen=True)
class DenseWeight:
    matrix: Tensor
    bias: Tensor | None
    widths: list[int]
    module_id: int

    @property
    def inputs(self) -> int:
        return self.matrix.shape[1]

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes

    def multiply(self, x: Tensor) -> Tensor:
        return float_matmul(x, self.matrix)


@dataclass(frozen=True)
class QuantizedWeight:
    """Stays packed, and is dequantized anew for each matmul."""

    slices: list[Tensor | Quantized]
    dtype: torch.dtype
    bias: Tensor | None
    widths: list[int]
    module_id: int

    @property
    def inputs(self) -> int:
        first = self.slices[0]
        return first.shape[1] if isinstance(first, Tensor) else first.inputs

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.slices)

    def multiply(self, x: Tensor) -> Tensor:
        def product(matrix: Tensor | Quantized) -> Tensor:
            values = matrix if isinstance(matrix, Tensor) else matrix.dequantize()
            if isinstance(matrix, Quantized) and matrix.kind in INTEGER_KINDS:
                return rounded_inputs(x, matrix) @ values.T
            return float_matmul(x, values.to(self.dtype))

        return torch.cat([product(each) for each in self.slices], dim=1)


def rounded_inputs(x: Tensor, matrix: Quantized) -> Tensor:
    """Each row's inputs in the matrix's groups, as multiples of 1/127 of the group's largest."""
    order = torch.arange(matrix.columns, device=x.device) if matrix.order is None else matrix.order
    groups = functional.pad(x, (0, 1))[:, order.clamp(max=matrix.inputs)].view(len(x), -1, GROUP_UNIT)
    largest = groups.abs().amax(2, keepdim=True).clamp(min=1e-30)
    rounded = (groups * largest.new_tensor(127).div(largest)).round() * (largest / 127)
    return rounded.flatten(1)[:, order.argsort()[: matrix.inputs]]


ReferenceWeight = DenseWeight | QuantizedWeight


def linear_with_lora(x: Tensor, weight: ReferenceWeight, adapter_masks: AdapterMasks) -> Tensor:
    y = weight.multiply(x)
    if weight.bias is not None:
        y += weight.bias
    add_lora(x, y, weight.widths, weight.module_id, adapter_masks)
    return y


def add_lora(x: Tensor, y: Tensor, widths: list[int], module_id: int, adapter_masks: AdapterMasks) -> None:
    for adapter, used in adapter_masks:
        loras = adapter.tensors.loras.get(module_id, ())
        for lora, part in zip(loras, torch.split(y, widths, 1), strict=False):
            if lora:
                part[used] = _expand(part[used], x[used].float() @ lora.a.float().T, lora).to(y.dtype)


def embed_with_lora(
    ids: Tensor, table: ReferenceWeight, first: int, module_id: int | None, adapter_masks: AdapterMasks
) -> Tensor:
    entries = (ids - first).clamp(0, table.widths[0] - 1)
    whole = table.matrix if isinstance(table, DenseWeight) else table.slices[0]
    y = whole[entries].float() if isinstance(whole, Tensor) else whole.rows(entries).dequantize()
    for adapter, used in adapter_masks:
        for lora in adapter.tensors.loras.get(module_id, ()) if module_id is not None else ():
            if lora:
                y[used] = _expand(y[used], lora.a[entries[used]].float(), lora)
    y[entries + first != ids] = 0
    for adapter, used in adapter_masks:
        if module_id is not None and (own := adapter.tensors.embedding):
            tokens, rows = torch.where(used[:, None] & (ids[:, None] == ids.new_tensor(own.ids)))
            y[tokens] = own.rows[rows].float()
    return y


def _expand(y: Tensor, shrunk: Tensor, lora: LoraWeights) -> Tensor:
    y = y + lora.scale * (shrunk @ lora.b.float().T)
    return y if lora.gain is None or lora.shift is None else lora.gain * y + lora.shift


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    x = x.float()
    if gated:
        gate, up = x.chunk(2, dim=-1)
        return activate(gate, activation, gated=False) * up
    if activation == "silu":
        return functional.silu(x)
    if activation == "relu":
        return functional.relu(x)
    if activation == "relu2":
        return functional.relu(x).square()
    if activation == "sigmoid":
        return x.sigmoid()
    if activation == "identity":
        return x
    return functional.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")
