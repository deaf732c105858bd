"""Runs the heavy calls of transformers' vision code on Graft's kernels, each in pieces of bounded work."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import (
    BLOCK_SIZE,
    Adapter,
    AttentionConfig,
    Batch,
    Cache,
    ColumnRun,
    Kernels,
    NormWeights,
    Weight,
)

# The multiplications and additions in one piece: about 10 ms on two recent cores, or on a GPU.
CPU_PIECE_FLOPS, GPU_PIECE_FLOPS = 5 * 10**9, 10**12
# Fewer would not pay for reading the weights.
MIN_PIECE_ROWS = 96


class PackedLinear(NamedTuple):
    weight: Weight
    outputs: int


class TowerKernels(TorchFunctionMode):
    """For one image. It may pause after any of torch's functions, but never inside a kernel."""

    def __init__(
        self,
        kernels: Kernels,
        linears: Mapping[int, PackedLinear],
        adapter: Adapter | None,
        end_piece: Callable[[], None],
    ) -> None:
        """`linears` is by the id of the parameter that stands in for each."""
        super().__init__()
        self._kernels, self._linears, self._adapter, self._end_piece = kernels, linears, adapter, end_piece
        self._piece_flops = CPU_PIECE_FLOPS if kernels.device.type == "cpu" else GPU_PIECE_FLOPS
        # Beside the native kernels torch has one thread. Elsewhere its own functions are as fast as any.
        self._is_native = kernels.name.startswith("cpu")
        self._batches: dict[tuple[int, int, bool], Batch] = {}
        self._caches: dict[tuple[int, int, int], Cache] = {}
        self._handlers: dict[Callable[..., Any], Callable[..., Tensor]] = {
            functional.linear: self._linear,
            functional.conv2d: self._embed_patches,
            functional.conv3d: self._embed_patches,
            functional.scaled_dot_product_attention: self._attention,
        }
        if self._is_native:
            self._handlers |= {functional.gelu: self._gelu, functional.layer_norm: self._layer_norm}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._handlers.get(func, func)(*args, **kwargs or {})
        self._end_piece()
        return result

    def _linear(self, x: Tensor, weight: Tensor, bias: None = None) -> Tensor:
        packed, outputs = self._linears[id(weight)]
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        y = rows.new_empty(len(rows), outputs)
        for piece in self._pieces(len(rows), 2 * rows.shape[1] * outputs):
            batch = self._batch(piece.stop - piece.start, with_adapter=True)
            self._kernels.linear(rows[piece], packed, y[piece])(batch)
        return y.view(*x.shape[:-1], outputs)

    def _embed_patches(self, pixels: Tensor, weight: Tensor, *_: object) -> Tensor:
        """A convolution whose stride is its kernel is a linear layer over patches."""
        axes = weight.dim() - 2
        for axis, size in enumerate(weight.shape[2:], 2):
            pixels = pixels.unfold(axis, size, size)
        return self._linear(pixels.movedim(1, 1 + axes).flatten(1 + axes), weight).movedim(-1, 1)

    def _gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        y = torch.empty_like(rows)
        self._kernels.activate(rows, "gelu_tanh" if approximate == "tanh" else "gelu", y)(self._batch(len(y)))
        return y.view(x.shape)

    def _layer_norm(
        self, x: Tensor, normalized_shape: Sequence[int], weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        rows = x.reshape(-1, weight.numel()).contiguous()
        y = torch.empty_like(rows)
        # An adapter's own weights are already in place, so this looks for none.
        norm = NormWeights(weight.flatten(), bias, eps, centered=True, module_id=0)
        self._kernels.norm(rows, None, 1, norm, y)(self._batch(len(y)))
        return y.view(x.shape)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if is_causal:
            raise ValueError("a vision tower's attention is causal")
        images, heads, tokens, size = query.shape
        out = query.new_empty(images, tokens, heads, size)
        if self._is_native and attn_mask is None and key.shape[2] == tokens:
            for own in zip(query, key, value, out, strict=True):
                self._attend_natively(*own, scale or size**-0.5)
            return out.transpose(1, 2)
        for piece in self._pieces(tokens, 4 * images * heads * size * key.shape[2]):
            mask = None if attn_mask is None else attn_mask.expand(-1, -1, tokens, -1)[:, :, piece]
            out[:, piece] = functional.scaled_dot_product_attention(
                query[:, :, piece], key, value, mask, scale=scale, enable_gqa=enable_gqa
            ).transpose(1, 2)
        return out.transpose(1, 2)

    def _attend_natively(self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, scale: float) -> None:
        kernels, (heads, tokens, size), kv_heads = self._kernels, query.shape, len(key)
        shape = math.ceil(tokens / BLOCK_SIZE), kv_heads, size
        if shape not in self._caches:
            self._caches[shape] = kernels.new_cache(*shape)
        cache, out = self._caches[shape], out.flatten(1)
        queries, keys, values = (each.transpose(0, 1).flatten(1).contiguous() for each in (query, key, value))
        # The kernel that fills the cache wants some query before the keys, and does not read it.
        width = kv_heads * size
        qkv, batch = keys.new_empty(tokens, size + 2 * width), self._batch(tokens)
        kernels.copy_columns(keys, [ColumnRun(0, size, width)], qkv)(batch)
        kernels.copy_columns(values, [ColumnRun(0, size + width, width)], qkv)(batch)
        kernels.rope_and_cache(qkv, None, cache)(batch)
        config = AttentionConfig(tuple(range(0, heads + 1, heads // kv_heads)), scale, causal=False)
        for piece in self._pieces(tokens, 4 * heads * size * tokens):
            # Any queries see every key if they pass for the sequence's last tokens.
            rows = piece.stop - piece.start
            kernels.attention(queries[piece], cache, config, out[piece])(self._batch(rows, tokens - rows))

    def _pieces(self, rows: int, flops_a_row: int) -> Iterator[slice]:
        most = max(MIN_PIECE_ROWS, self._piece_flops // flops_a_row)
        size = math.ceil(rows / math.ceil(rows / most))
        for first in range(0, rows, size):
            if first:
                self._end_piece()
            yield slice(first, min(rows, first + size))

    def _batch(self, rows: int, start: int = 0, with_adapter: bool = False) -> Batch:
        key = rows, start, with_adapter
        if key not in self._batches:
            blocks = [list(range(math.ceil((start + rows) / BLOCK_SIZE)))] if self._is_native else []
            batch: ForwardBatch[Adapter] = ForwardBatch()
            batch.add_row([0] * rows, start, blocks, self._adapter if with_adapter else None)
            self._batches[key] = self._kernels.prepare_batch(batch)
        return self._batches[key]
