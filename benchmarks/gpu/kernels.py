"""Each kernel beside torch's own way to do its job."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import cycle

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.card import Card
from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import (
    BLOCK_SIZE,
    Adapter,
    AdapterTensors,
    AttentionConfig,
    Batch,
    Kernels,
    LoraWeights,
    NormWeights,
    RoutingConfig,
)
from graft_server.kernels.reference.attention import PagedCache
from graft_server.kernels.selection.selector import choose_kernels
from graft_server.kernels.triton.ops import sampling
from graft_server.spec.model import ModelSpec

RANK = 16


@dataclass(frozen=True)
class Job:
    name: str
    ours: Callable[[], object]
    torchs: Callable[[], object]
    moved_bytes: float
    flop: float = 0


def fill_at_random(cache: object) -> None:
    assert isinstance(cache, PagedCache)
    cache.keys.normal_(), cache.values.normal_()


class KernelJobs:
    """For a step of `rows` requests with `length` new tokens each, which end at `context`."""

    def __init__(
        self, card: Card, kernels: Kernels, spec: ModelSpec, rows: int, length: int, context: int
    ) -> None:
        self._card, self._kernels, self._spec = card, kernels, spec
        self._tokens, self._length, self._context = rows * length, length, context
        each = -(-context // BLOCK_SIZE)
        self._tables: list[list[int]] = torch.randperm(rows * each).view(rows, each).tolist()
        self._batch = self._prepare([None])

    def _prepare(self, adapters: Sequence[Adapter | None]) -> Batch:
        batch: ForwardBatch[Adapter] = ForwardBatch()
        for table, adapter in zip(self._tables, cycle(adapters), strict=False):
            batch.add_row([0] * self._length, self._context - self._length, [table], adapter)
        return self._kernels.prepare_batch(batch)

    def __iter__(self) -> Iterator[Job]:
        spec = self._spec
        yield from self._linear("gate and up", spec.hidden_size, [spec.intermediate_size] * 2)
        yield from self._linear("down", spec.intermediate_size, [spec.hidden_size])
        yield from self._attention()
        yield from self._pointwise()
        yield from self._experts()

    def _linear(self, name: str, inputs: int, widths: list[int]) -> Iterator[Job]:
        kernels, outputs, count = self._kernels, sum(widths), min(32, len(self._tables))
        x, out, matrix = self._buffer(inputs), self._buffer(outputs), self._random(outputs, inputs)
        op = kernels.linear(x, kernels.pack_weight(torch.split(matrix, widths), None, module_id=1), out)
        cast, flop = x.to(matrix.dtype), 2 * self._tokens * matrix.numel()
        yield Job(name, partial(op, self._batch), lambda: cast @ matrix.T, matrix.nbytes, flop)

        loras = [LoraWeights(torch.randn(RANK, inputs), torch.randn(width, RANK), 1) for width in widths]
        on_host = kernels.pack_adapter(AdapterTensors({1: loras}))
        adapters = [kernels.upload_adapter(on_host) for _ in range(count)]
        mixed = self._prepare(adapters)
        ranks = RANK * len(widths)
        a, b = self._random(count, inputs, ranks), self._random(count, RANK, outputs)

        def batched() -> Tensor:
            lora = (cast.view(count, -1, inputs) @ a)[..., :RANK] @ b
            return cast @ matrix.T + lora.flatten(0, 1)

        moved = matrix.nbytes + count * on_host.nbytes
        yield Job(f"{name}, {count} adapters", partial(op, mixed), batched, moved, flop)

    def _attention(self) -> Iterator[Job]:
        spec, kernels, rows = self._spec, self._kernels, len(self._tables)
        size, group = spec.head_size, spec.num_heads // spec.num_kv_heads
        cache = kernels.new_cache(sum(map(len, self._tables)), spec.num_kv_heads, size)
        fill_at_random(cache)
        qkv, cos_sin = self._buffer((spec.num_heads + 2 * spec.num_kv_heads) * size), self._buffer(size)
        config = AttentionConfig(tuple(range(0, spec.num_heads + 1, group)), size**-0.5)
        op = kernels.attention(qkv, cache, config, self._buffer(spec.num_heads * size))
        queries = self._random(rows, spec.num_heads, self._length, size)
        keys, values = self._random(2, rows, spec.num_kv_heads, self._context, size)
        dense = partial(functional.scaled_dot_product_attention, is_causal=self._length > 1, enable_gqa=True)
        flop = 4 * queries.numel() * (self._context - self._length / 2)
        yield Job(
            "attention", partial(op, self._batch), lambda: dense(queries, keys, values), 2 * keys.nbytes, flop
        )

        def rotated() -> Tensor:
            first, second = qkv.view(self._tokens, -1, size).chunk(2, dim=-1)
            cosine, sine = cos_sin[:, None].chunk(2, dim=-1)
            return torch.cat([first * cosine - second * sine, second * cosine + first * sine], dim=-1)

        rotate = kernels.rope_and_cache(qkv, cos_sin.fill_(0.5**0.5), cache)
        yield Job("RoPE and cache", partial(rotate, self._batch), rotated, 2 * qkv.nbytes)

    def _pointwise(self) -> Iterator[Job]:
        spec, kernels = self._spec, self._kernels
        residual, delta, normed = (self._buffer(spec.hidden_size) for _ in range(3))
        weight = residual[0].clone()
        norm = kernels.norm(
            residual, delta, 1, NormWeights(weight, None, 1e-5, centered=False, module_id=0), normed
        )
        plain = partial(functional.rms_norm, normalized_shape=[len(weight)], weight=weight)
        yield Job(
            "add and norm", partial(norm, self._batch), lambda: plain(residual.add_(delta)), 4 * delta.nbytes
        )

        both, out = self._buffer(2 * spec.intermediate_size), self._buffer(spec.intermediate_size)
        op, (gate, up) = kernels.activate(both, "silu", out), both.chunk(2, dim=1)
        yield Job("activation", partial(op, self._batch), lambda: functional.silu(gate) * up, 3 * out.nbytes)

        logits = self._buffer(spec.vocab_size)[: len(self._tables)]
        quantiles = torch.rand(len(logits), device=logits.device)

        def sampled() -> Tensor:
            return torch.searchsorted(logits.softmax(1).cumsum(1), quantiles[:, None])

        yield Job("sampling", lambda: sampling.sample(logits, quantiles), sampled, logits.nbytes)

    def _experts(self) -> Iterator[Job]:
        spec, card = self._spec, self._card
        count, top_k, hidden, inner = (
            spec.num_experts,
            spec.num_experts_per_tok,
            spec.hidden_size,
            spec.intermediate_size,
        )
        ups, downs = self._random(count, 2 * inner, hidden), self._random(count, hidden, inner)
        x, scores, out = self._buffer(hidden), self._buffer(count), self._buffer(hidden)
        # torch is given the routing for free, since a graph could not read it back.
        chosen = scores.topk(top_k).indices
        members = [(chosen == expert).nonzero()[:, 0] for expert in range(count)]
        used = [(tokens, ups[e], downs[e]) for e, tokens in enumerate(members) if len(tokens)]

        def looped() -> None:
            for tokens, up, down in used:
                gate, rest = (x[tokens].to(up.dtype) @ up.T).chunk(2, dim=1)
                out.index_add_(0, tokens, ((functional.silu(gate) * rest) @ down.T).float())

        each_expert = 3 * inner * hidden
        moved, flop = len(used) * each_expert * ups.itemsize, 2 * chosen.numel() * each_expert
        for path in ["grouped", *["stk"] * bool(find_spec("stk"))]:
            kernels = self._kernels
            if path != "grouped":
                kernels = choose_kernels("triton", card.device, card.dtype, 1, path).kernels
            gate_up = [kernels.pack_weight(ups[e].chunk(2), None, e) for e in range(count)]
            down = [kernels.pack_weight([downs[e]], None, count + e) for e in range(count)]
            op = kernels.fused_moe(x, scores, RoutingConfig(top_k), gate_up, down, "silu", out)
            yield Job(f"experts, {path}", partial(op, self._batch), looped, moved, flop)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._card.dtype, device=self._card.device).mul_(0.02)

    def _buffer(self, width: int) -> Tensor:
        return torch.randn(self._tokens, width, device=self._card.device)
