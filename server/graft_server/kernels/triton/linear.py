"""A projection with its LoRA. Each matmul goes to the best kernel for its size that is not disabled."""

from collections.abc import Set
from dataclasses import dataclass

import torch
from torch import Tensor

from graft_server.kernels.reference import linear as reference
from graft_server.kernels.triton.batch import TritonBatch
from graft_server.kernels.triton.kernel_names import KernelName
from graft_server.kernels.triton.ops.dequantize import dequantize
from graft_server.kernels.triton.ops.lora import add_lora
from graft_server.kernels.triton.ops.matmul import in_stored_order, matmul
from graft_server.kernels.triton.ops.routing import Routing
from graft_server.kernels.triton.ops.scaled_mm import scaled_mm, suits_scaled_mm
from graft_server.kernels.triton.tiles import MIN_ROWS, Tiles
from graft_server.kernels.triton.weights import DeviceWeight, Matrices, dequantize_in_torch

# Of a matrix that is dequantized for cuBLAS, at once.
MAX_DEQUANTIZED_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Linear:
    tiles: Tiles
    disabled: Set[KernelName]

    def can_capture(self, weight: DeviceWeight, grouped: bool) -> bool:
        """Whether a graph can hold its matmuls and its LoRA. The last resorts wait for the device."""
        if "lora" in self.disabled:
            return False
        if grouped:
            return self._has_triton_kernels(weight)
        is_dense = all(part.kind == "dense" for part in weight.parts)
        return is_dense or not {"quantized_matmul", "dequantize"} <= self.disabled

    def matmul(self, x: Tensor, weight: DeviceWeight, out: Tensor) -> None:
        for part, bias, own in _by_part(weight, out):
            if self._suits_triton(part, x):
                matmul(x, part, bias, own, None, self.tiles)
                continue
            if part.kind == "dense":
                self.dense_matmul(x, part.values[0], own)
            elif self._suits_scaled_mm(part, x):
                scaled_mm(x, part, own, self.tiles)
            else:
                self._dequantized_matmul(x, part, own)
            if bias is not None:
                own.add_(bias)

    def grouped_matmul(
        self, x: Tensor, weight: DeviceWeight, out: Tensor, routing: Routing, batch: TritonBatch
    ) -> None:
        """`out` has a row for each pair, and x one for each pair or for each token."""
        is_prefill = not (batch.is_graph or batch.is_decode) and len(out) > MIN_ROWS * weight.experts
        if self._has_triton_kernels(weight) and (self.tiles.tensor_cores or not is_prefill):
            for part, bias, own in _by_part(weight, out):
                matmul(x, part, bias, own, routing, self.tiles)
            return
        for expert, pairs in routing.members_on_host():
            products = out.new_empty(len(pairs), out.shape[1])
            self.matmul(x[pairs // (len(out) // len(x))], weight.of_expert(expert), products)
            out[pairs] = products

    def dense_matmul(self, x: Tensor, matrix: Tensor, out: Tensor) -> None:
        """cuBLAS knows each card better than one table of tiles could."""
        x = x.to(matrix.dtype)
        if "cublas" in self.disabled or x.is_cpu:
            # Every device multiplies float32, with nothing of its own for the result's type.
            out.copy_(x.float() @ matrix.float().T)
        elif x.dtype == out.dtype:
            torch.mm(x, matrix.T, out=out)
        elif out.is_contiguous():
            torch.mm(x, matrix.T, out_dtype=out.dtype, out=out)
        else:
            out.copy_(torch.mm(x, matrix.T, out_dtype=out.dtype))

    def add_lora(
        self, x: Tensor, weight: DeviceWeight, out: Tensor, batch: TritonBatch, routing: Routing | None
    ) -> None:
        if not batch.module_mask & weight.module_mask:
            return
        if "lora" not in self.disabled:
            add_lora(x, weight, out, batch, routing)
        elif not routing:
            reference.add_lora(x, out, weight.widths, weight.module_id, batch.reference.adapter_masks)
        else:
            for expert, pairs in routing.members_on_host():
                tokens, products = pairs // routing.top_k, out[pairs]
                masks = [(adapter, used[tokens]) for adapter, used in batch.reference.adapter_masks]
                inputs = x[pairs // (len(out) // len(x))]
                reference.add_lora(inputs, products, weight.widths, weight.module_id + expert, masks)
                out[pairs] = products

    def _has_triton_kernels(self, weight: DeviceWeight) -> bool:
        return all(_triton_kernel(part) not in self.disabled for part in weight.parts)

    def _suits_triton(self, part: Matrices, x: Tensor) -> bool:
        if _triton_kernel(part) in self.disabled or self._suits_scaled_mm(part, x):
            return False
        if part.kind == "dense":
            return len(x) <= self.tiles.tuning.max_triton_rows or "cublas" in self.disabled
        return len(x) <= self.tiles.max_fused_rows or "dequantize" in self.disabled

    def _suits_scaled_mm(self, part: Matrices, x: Tensor) -> bool:
        return "scaled_mm" not in self.disabled and suits_scaled_mm(part, x.shape[1], len(x))

    def _dequantized_matmul(self, x: Tensor, part: Matrices, out: Tensor) -> None:
        dtype = self.tiles.dtype
        if "dequantize" in self.disabled:
            self.dense_matmul(x, dequantize_in_torch(part, x.shape[1], dtype), out)
            return
        x = in_stored_order(x, part, len(x), None, self.tiles)
        outputs = max(1, MAX_DEQUANTIZED_BYTES // (256 * part.columns * dtype.itemsize)) * 256
        scratch = x.new_empty(min(outputs, part.outputs), part.columns)
        for first in range(0, part.outputs, outputs):
            matrix = scratch[: part.outputs - first]
            dequantize(part, first, matrix, self.tiles)
            self.dense_matmul(x, matrix[:, : x.shape[1]], out[:, first : first + outputs])


def _triton_kernel(part: Matrices) -> KernelName:
    return "matmul" if part.kind == "dense" else "quantized_matmul"


def _by_part(weight: DeviceWeight, out: Tensor) -> list[tuple[Matrices, Tensor | None, Tensor]]:
    """Each with its columns of the bias and of `out`."""
    if len(weight.parts) == 1:
        return [(weight.parts[0], weight.bias, out)]
    widths = [part.outputs for part in weight.parts]
    biases = [None] * len(widths) if weight.bias is None else torch.split(weight.bias, widths, 1)
    return list(zip(weight.parts, biases, torch.split(out, widths, 1), strict=True))
