"""Whole steps through the runner, sampling and the host's work included."""

import time
from itertools import count
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from benchmarks.gpu.card import Card
from benchmarks.gpu.kernels import fill_at_random
from graft_server.adapters.loaded import LoadedAdapter
from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import BLOCK_SIZE, AdapterTensors, Kernels, LoraWeights
from graft_server.layers.binder import Binder
from graft_server.models.config import ModelConfig
from graft_server.models.decoder import Decoder
from graft_server.sampling.params import Watermark
from graft_server.spec.cache_groups import cache_groups
from graft_server.weights.layout import WeightSlice
from graft_server.worker.model_runner import ModelRunner
from graft_server.worker.step import LAST_SAMPLED, NewRequest, Step, StepRow
from graft_server.worker.tasks import TaskDefaults

RANK = 16


class RandomCheckpoint:
    quantization = SimpleNamespace(fp8_cache=False, table_quantizer=None)

    def __init__(self, card: Card) -> None:
        self._card = card

    def packed(self, part: WeightSlice) -> Tensor:
        shape, card = (len(part.rows), len(part.columns)), self._card
        return torch.randn(shape, dtype=card.dtype, device=card.device).mul_(shape[1] ** -0.5)

    matrix = table = packed

    def parameter(self, modules: object, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.ones(shape)

    def cache_scales(self, keys: object, values: object, kv_heads: int) -> None:
        return None


class Steps:
    def __init__(
        self, card: Card, kernels: Kernels, config: ModelConfig, max_rows: int, context: int, steps: int
    ) -> None:
        """Holds `max_rows` requests that decode `steps` tokens after `context`."""
        self._card, self._kernels, self._spec = card, kernels, config.spec
        self._context, self._steps = context, steps
        blocks_per_group = -(-(context + steps) // BLOCK_SIZE)
        self._blocks_each = blocks_per_group * len(cache_groups(config.spec))
        self._model = Decoder(config.spec, config.ropes, ParallelState(0, (0, config.spec.num_heads)))
        binder = Binder(kernels, cast(Any, RandomCheckpoint(card)), max(max_rows, context))
        self._model.load(binder, context + steps, max_rows * blocks_per_group)
        for cache in binder.caches.values():
            fill_at_random(cache)
        self._model.capture_graph(max_rows, RANK)
        self._runner = ModelRunner(self._model, kernels, Watermark(), TaskDefaults())
        self._adapter = self._random_adapter()
        self._handles = count(1)

    def prompt(self) -> tuple[float, float, float]:
        """Seconds, bytes and arithmetic."""
        spec, tokens = self._spec, self._context
        row = StepRow(0, 0, [1] * tokens, range(self._blocks_each), samples=True)
        for _ in range(2):
            start = time.perf_counter()
            self._runner.run(Step([row], [NewRequest(0)]))
        attention = 2 * spec.num_layers * spec.num_heads * spec.head_size * tokens**2
        flop = 2 * tokens * self._body_parameters(spec.num_experts_per_tok) + attention
        return time.perf_counter() - start, self._weight_bytes(tokens), flop

    def decode(self, rows: int, adapters: int) -> tuple[float, float, float]:
        """The same for one of many steps, each of which starts while the one before is running."""
        spec, runner, each = self._spec, self._runner, self._blocks_each
        handles = [next(self._handles) for _ in range(adapters)]
        for handle in handles:
            runner.add_adapter(handle, self._adapter)
        added = [
            NewRequest(row, handles[row % adapters] if adapters else 0, cached_tokens=[1] * self._context)
            for row in range(rows)
        ]
        first = [
            StepRow(r, self._context, [r + 1], range(r * each, (r + 1) * each), True) for r in range(rows)
        ]
        runner.run(Step(first, added, installed_adapters=handles))
        start = time.perf_counter()
        for position in range(self._context + 1, self._context + self._steps):
            last = runner.start(
                Step([StepRow(row, position, [LAST_SAMPLED], (), True) for row in range(rows)])
            )
        last.results()
        elapsed = (time.perf_counter() - start) / (self._steps - 1)
        runner.run(Step(evicted_adapters=handles))
        cached = (
            rows
            * (self._context + self._steps / 2)
            * spec.num_layers
            * 2
            * spec.num_kv_heads
            * spec.head_size
        )
        moved = (
            self._weight_bytes(rows)
            + cached * self._card.dtype.itemsize
            + adapters * self._adapter.packed.nbytes
        )
        return elapsed, moved, 2 * rows * self._body_parameters(spec.num_experts_per_tok)

    def _body_parameters(self, experts: float) -> float:
        spec = self._spec
        attention = 2 * (spec.num_heads + spec.num_kv_heads) * spec.head_size
        return spec.num_layers * spec.hidden_size * (attention + 3 * spec.intermediate_size * max(1, experts))

    def _weight_bytes(self, tokens: int) -> float:
        """With as many experts as tokens are expected to reach if they choose at random."""
        spec = self._spec
        reached = spec.num_experts and spec.num_experts * (
            1 - (1 - spec.num_experts_per_tok / spec.num_experts) ** tokens
        )
        return (
            self._body_parameters(reached) + spec.vocab_size * spec.hidden_size
        ) * self._card.dtype.itemsize

    def _random_adapter(self) -> LoadedAdapter:
        """On every projection but the head and the experts. Each installation is a copy of its own."""
        layout = self._model.layout
        projections = {each.projection for places in layout.placements.values() for each in places}
        loras = {
            projection.module_id: [
                LoraWeights(torch.randn(RANK, len(part.columns)), torch.randn(len(part.rows), RANK), 1e-4)
                for part in projection.slices
            ]
            for projection in projections - {layout.head}
            if all(weight_name.expert is None for weight_name in projection.slices[0].weight_names)
        }
        return LoadedAdapter(
            self._kernels.pack_adapter(AdapterTensors(loras)), self._spec.vocab_size, False, [], []
        )
