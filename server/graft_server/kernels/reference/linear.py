"""Projections with LoRA, and the activations between them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from graft_server.kernels.interface import Activation, LoraWeights
from graft_server.kernels.quantized import Quantized
from graft_server.kernels.reference.adapter import AdapterMasks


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


@dataclass(frozen=True)
class QuantizedWeight:
    """Stays packed, and is dequantized anew for each matmul."""

    slices: list[Tensor | Quantized]
    dtype: torch.dtype
    bias: Tensor | None
    widths: list[int]
    module_id: int

    @property
    def matrix(self) -> Tensor:
        return torch.cat(
            [(each if isinstance(each, Tensor) else each.dequantize()).to(self.dtype) for each in self.slices]
        )

    @property
    def inputs(self) -> int:
        first = self.slices[0]
        return first.shape[1] if isinstance(first, Tensor) else first.inputs

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.slices)


ReferenceWeight = DenseWeight | QuantizedWeight


def linear_with_lora(x: Tensor, weight: ReferenceWeight, adapter_masks: AdapterMasks) -> Tensor:
    matrix = weight.matrix
    y = functional.linear(x.to(matrix.dtype), matrix).float()
    if weight.bias is not None:
        y += weight.bias
    for adapter, used in adapter_masks:
        loras = adapter.tensors.loras.get(weight.module_id, ())
        for lora, part in zip(loras, torch.split(y, weight.widths, 1), strict=False):
            if lora:
                part[used] = _expand(part[used], x[used] @ lora.a.float().T, lora)
    return y


def embed_with_lora(
    ids: Tensor, table: ReferenceWeight, first: int, module_id: int | None, adapter_masks: AdapterMasks
) -> Tensor:
    entries = (ids - first).clamp(0, len(table.matrix) - 1)
    y = table.matrix[entries].float()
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
