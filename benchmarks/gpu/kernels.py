"""Each kernel beside torch's own way to compute the same result from the same numbers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import cycle

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.card import Card
from benchmarks.gpu.models import fill_at_random, random_matrix, random_quantized
from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import (
    BLOCK_SIZE,
    Adapter,
    AdapterTensors,
    AttentionConfig,
    Batch,
    LogitsFilter,
    LoraWeights,
    NormWeights,
    Op,
    RoutingConfig,
)
from graft_server.kernels.quantized import Quantized, QuantType
from graft_server.kernels.selection.self_test import TOLERANCES
from graft_server.kernels.selection.triton_setup import TritonSetup
from graft_server.spec.model import ModelSpec

RANK = 16
# Of FP8 tensor cores, which round the inputs to three bits.
FP8_TOLERANCE = 0.08


@dataclass(frozen=True)
class Job:
    ours: Callable[[], Tensor]
    # It changes no input.
    torchs: Callable[[], Tensor]
    moved_bytes: float
    flop: float = 0
    tolerance: float = 0

    def error(self) -> float:
        """Of the worst row, relative to its length."""
        expected = self.torchs().float()
        return float(((self.ours() - expected).norm(dim=1) / expected.norm(dim=1)).max())

    def is_right(self, error: float, dtype: torch.dtype) -> bool:
        return error < max(self.tolerance, TOLERANCES[dtype])


class KernelJobs:
    """For a step of `rows` requests with `length` new tokens each, which end at `context`."""

    def __init__(
        self, card: Card, setup: TritonSetup, spec: ModelSpec, rows: int, length: int, context: int
    ) -> None:
        self._card, self._setup, self._kernels, self._spec = card, setup, setup.kernels(), spec
        self._tokens, self._length, self._context = rows * length, length, context
        self._blocks = torch.randperm(rows * -(-context // BLOCK_SIZE)).view(rows, -1)
        self._batch = self._prepare([None])
        hidden, inner, size = spec.hidden_size, spec.intermediate_size, spec.head_size
        self._projections = {
            "qkv": (hidden, [spec.num_heads * size, *[spec.num_kv_heads * size] * 2]),
            "gate and up": (hidden, [inner] * 2),
            "down": (inner, [hidden]),
        }

    def __iter__(self) -> Iterator[tuple[str, Callable[[], Job]]]:
        """A job takes its memory only when it is made."""
        for name in self._projections:
            yield name, partial(self.linear, name)
            yield f"{name} with LoRA", partial(self.lora, name)
        for kind in ("int4", "nf4", "fp8"):
            for name in ("gate and up", "down"):
                yield f"{name} in {kind}", partial(self.linear, name, kind)
        yield "attention", self.attention
        yield "RoPE and cache", self._rope
        yield "add and norm", self._norm
        yield "activation", self._activation
        yield "top-p", self._top_p
        yield "experts", self.experts
        if find_spec("stk") and self._setup.tiles.tensor_cores:
            yield "experts, stk", partial(self.experts, "stk")

    def linear(self, name: str, kind: QuantType | None = None) -> Job:
        """torch multiplies the same weights in 16 bits."""
        (inputs, widths), card = self._projections[name], self._card
        stored = (
            random_quantized(card, kind, sum(widths), inputs)
            if kind
            else random_matrix(card, sum(widths), inputs)
        )
        matrix = stored.dequantize().to(card.dtype) if isinstance(stored, Quantized) else stored
        x, out, weight = (
            self._input(inputs),
            self._output(len(matrix)),
            self._kernels.pack_weight([stored], None, 1),
        )
        ours, flop = self._run(self._kernels.linear(x, weight, out), out), 2 * len(x) * matrix.numel()
        return Job(ours, lambda: x @ matrix.T, weight.nbytes, flop, FP8_TOLERANCE * (kind == "fp8"))

    def lora(self, name: str) -> Job:
        """With 32 adapters, or one for each request if there are fewer."""
        (inputs, widths), kernels, card = self._projections[name], self._kernels, self._card
        count, matrix = min(32, len(self._blocks)), random_matrix(card, sum(widths), inputs)
        a = random_matrix(card, count * len(widths) * RANK, inputs).view(count, len(widths), RANK, inputs)
        b = random_matrix(card, count * len(matrix), RANK).view(count, -1, RANK).split(widths, 1)
        tensors = (
            AdapterTensors({1: [LoraWeights(a[index, part], own[index], 1) for part, own in enumerate(b)]})
            for index in range(count)
        )
        adapters = [kernels.upload_adapter(kernels.pack_adapter(each)) for each in tensors]
        x, out = self._input(inputs), self._output(len(matrix))
        op = kernels.linear(x, kernels.pack_weight(torch.split(matrix, widths), None, 1), out)

        def batched() -> Tensor:
            by_adapter = x.view(-1, count, inputs).transpose(0, 1)
            parts = [by_adapter @ a[:, part].mT @ own.mT for part, own in enumerate(b)]
            return x @ matrix.T + torch.cat(parts, dim=2).transpose(0, 1).flatten(0, 1)

        moved = matrix.nbytes + sum(each.nbytes for each in adapters)
        return Job(self._run(op, out, self._prepare(adapters)), batched, moved, 2 * len(x) * matrix.numel())

    def attention(self) -> Job:
        spec, rows, size = self._spec, len(self._blocks), self._spec.head_size
        cache = self._kernels.new_cache(self._blocks.numel(), spec.num_kv_heads, size)
        slots = (self._blocks[..., None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten(1)[
            :, : self._context
        ]
        keys, values = (
            half[slots.to(half.device)].transpose(1, 2).contiguous() for half in fill_at_random(cache)
        )
        qkv, out = self._buffer(sum(self._projections["qkv"][1])), self._input(spec.num_heads * size)
        config = AttentionConfig(
            tuple(range(0, spec.num_heads + 1, spec.num_heads // spec.num_kv_heads)), size**-0.5
        )
        queries = qkv[:, : out.shape[1]].to(keys.dtype).view(rows, self._length, -1, size).transpose(1, 2)

        def dense() -> Tensor:
            result = functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=self._length > 1, enable_gqa=True
            )
            return result.transpose(1, 2).reshape(out.shape)

        flop = 4 * queries.numel() * (self._context - self._length / 2)
        return Job(
            self._run(self._kernels.attention(qkv, cache, config, out), out), dense, 2 * keys.nbytes, flop
        )

    def experts(self, moe_kernel: str = "grouped") -> Job:
        """torch is given the routing for free. Where its grouped matmul has no kernel, it loops."""
        spec, card, kernels = self._spec, self._card, self._setup.kernels(moe_kernel)
        count, top_k, hidden, inner = (
            spec.num_experts,
            spec.num_experts_per_tok,
            spec.hidden_size,
            spec.intermediate_size,
        )
        ups = random_matrix(card, count * 2 * inner, hidden).view(count, -1, hidden)
        downs = random_matrix(card, count * hidden, inner).view(count, -1, inner)
        x, scores, out = self._input(hidden), self._buffer(count), self._output(hidden)
        best_scores, best = scores.topk(top_k)
        pairs, counts = best.flatten().argsort(), best.flatten().bincount(minlength=count)
        ends, sizes, shares = counts.cumsum(0).int(), counts.tolist(), best_scores.softmax(1).to(card.dtype)
        tokens, places = pairs // top_k, pairs.argsort()

        def grouped(rows: Tensor, matrices: Tensor) -> Tensor:
            if "grouped_mm" not in self._setup.disabled:
                return torch._grouped_mm(rows, matrices.mT, ends)
            return torch.cat(
                [own @ matrix.T for own, matrix in zip(torch.split(rows, sizes), matrices, strict=True)]
            )

        def sorted_by_expert() -> Tensor:
            gate, up = grouped(x[tokens], ups).chunk(2, dim=1)
            results = grouped(functional.silu(gate) * up, downs)[places]
            return (results.view(len(x), top_k, -1) * shares[..., None]).sum(1)

        gate_up = [kernels.pack_weight(ups[each].chunk(2), None, each) for each in range(count)]
        down = [kernels.pack_weight([downs[each]], None, count + each) for each in range(count)]
        op = kernels.fused_moe(x, scores, RoutingConfig(top_k), gate_up, down, "silu", out)
        moved = sum(map(bool, sizes)) * 3 * inner * hidden * ups.itemsize
        return Job(self._run(op, out), sorted_by_expert, moved, 6 * len(pairs) * inner * hidden)

    def _rope(self) -> Job:
        spec, size = self._spec, self._spec.head_size
        qkv, angles = self._buffer(sum(self._projections["qkv"][1])), self._buffer(size // 2)
        cache = self._kernels.new_cache(self._blocks.numel(), spec.num_kv_heads, size)
        cosine, sine, width = angles.cos(), angles.sin(), spec.num_heads * size

        def rotated() -> Tensor:
            first, second = qkv.view(self._tokens, -1, size).chunk(2, dim=-1)
            halves = (
                first * cosine[:, None] - second * sine[:, None],
                second * cosine[:, None] + first * sine[:, None],
            )
            return torch.cat(halves, dim=-1).flatten(1)[:, :width]

        op = self._kernels.rope_and_cache(qkv, torch.cat([cosine, sine], dim=1), cache)
        return Job(self._run(op, qkv[:, :width]), rotated, 2 * qkv.nbytes)

    def _norm(self) -> Job:
        width = self._spec.hidden_size
        residual, delta, out = self._buffer(width), self._output(width), self._input(width)
        weight = residual[0].clone()
        op = self._kernels.norm(
            residual, delta, 1, NormWeights(weight, None, 1e-5, centered=False, module_id=0), out
        )
        moved = 2 * residual.nbytes + delta.nbytes + out.nbytes
        return Job(
            self._run(op, out), lambda: functional.rms_norm(residual + delta, [width], weight, 1e-5), moved
        )

    def _activation(self) -> Job:
        both, out = self._output(2 * self._spec.intermediate_size), self._input(self._spec.intermediate_size)
        op, (gate, up) = self._kernels.activate(both, "silu", out), both.chunk(2, dim=1)
        return Job(self._run(op, out), lambda: functional.silu(gate) * up, both.nbytes + out.nbytes)

    def _top_p(self) -> Job:
        logits = 3 * torch.randn(len(self._blocks), self._spec.vocab_size, device=self._card.device)
        filters = [LogitsFilter(row, 1, 0, 0.9, 0) for row in range(len(logits))]

        def selected() -> Tensor:
            self._kernels.filter_logits(own := logits.clone(), filters)
            return own.softmax(1)

        def by_sorting() -> Tensor:
            ordered = logits.sort(descending=True).values
            short = (ordered.softmax(1).cumsum(1) < 0.9).sum(1, keepdim=True)
            return logits.masked_fill(logits < ordered.gather(1, short), -torch.inf).softmax(1)

        return Job(selected, by_sorting, 2 * logits.nbytes)

    def _prepare(self, adapters: Sequence[Adapter | None]) -> Batch:
        batch: ForwardBatch[Adapter] = ForwardBatch()
        for table, adapter in zip(self._blocks.tolist(), cycle(adapters), strict=False):
            batch.add_row([0] * self._length, self._context - self._length, [table], adapter)
        return self._kernels.prepare_batch(batch)

    def _run(self, op: Op, out: Tensor, batch: Batch | None = None) -> Callable[[], Tensor]:
        def run() -> Tensor:
            op(batch or self._batch)
            return out

        return run

    def _input(self, width: int) -> Tensor:
        return self._buffer(width).to(self._kernels.activation_dtypes.inputs)

    def _output(self, width: int) -> Tensor:
        return self._buffer(width).to(self._kernels.activation_dtypes.outputs)

    def _buffer(self, width: int) -> Tensor:
        return torch.randn(self._tokens, width, device=self._card.device)
