"""Whole steps through the runner, sampling and the host's work included."""

import time
from collections.abc import Iterator
from itertools import count, islice, pairwise
from statistics import median_low
from typing import Any, NamedTuple, cast

import torch

from benchmarks.gpu.card import Card
from benchmarks.gpu.models import RandomCheckpoint, fill_at_random
from graft_server.adapters.loaded import LoadedAdapter
from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import BLOCK_SIZE, AdapterTensors, Kernels, LoraWeights
from graft_server.kernels.quantized import QuantType
from graft_server.layers.binder import Binder
from graft_server.models.config import ModelConfig
from graft_server.models.decoder import Decoder
from graft_server.sampling.params import SamplingParams, Watermark
from graft_server.spec.cache_groups import cache_groups
from graft_server.worker.model_runner import ModelRunner
from graft_server.worker.step import LAST_SAMPLED, NewRequest, Step, StepRow
from graft_server.worker.tasks import TaskDefaults

RANK = 16


class StepCost(NamedTuple):
    seconds: float
    moved_bytes: float
    flop: float


class Steps:
    def __init__(
        self,
        card: Card,
        kernels: Kernels,
        config: ModelConfig,
        max_rows: int,
        context: int,
        steps: int,
        prompt_tokens: int = 0,
        quantized: QuantType | None = None,
    ) -> None:
        """Holds `max_rows` requests that decode `steps` tokens after `context`, or one prompt."""
        self._card, self._kernels, self._spec = card, kernels, config.spec
        self._context, self._steps, self._prompt_tokens = context, steps, prompt_tokens
        self._groups = len(cache_groups(config.spec))
        blocks = max(max_rows * _blocks(context + steps), _blocks(prompt_tokens))
        self._model = Decoder(config.spec, config.ropes, ParallelState(0, (0, config.spec.num_heads)))
        binder = Binder(kernels, cast(Any, RandomCheckpoint(card, quantized)), max(max_rows, prompt_tokens))
        self._model.load(binder, max(context + steps, prompt_tokens), blocks)
        # A step reads only a few rows of the embedding.
        self._read_bytes = (
            binder.weight_bytes - config.spec.vocab_size * config.spec.hidden_size * card.dtype.itemsize
        )
        for cache in binder.caches.values():
            fill_at_random(cache)
        self._model.capture_graph(max_rows, RANK)
        self.runner = ModelRunner(self._model, kernels, Watermark(), TaskDefaults())
        self._adapter = self._random_adapter()
        self._handles = count(1)

    def prompt(self, with_adapter: bool) -> StepCost:
        spec, tokens, handles = self._spec, self._prompt_tokens, self._install(with_adapter)
        row = StepRow(0, 0, [1] * tokens, range(_blocks(tokens) * self._groups), samples=True)
        times = []
        for _ in range(min(5, self._steps)):
            start = time.perf_counter()
            self.runner.run(Step([row], [NewRequest(0, handles[0] if handles else 0)]))
            times.append(time.perf_counter() - start)
        self.runner.run(Step(dropped_requests=[0], evicted_adapters=handles))
        attention = 2 * spec.num_layers * spec.num_heads * spec.head_size * tokens**2
        flop = 2 * tokens * self._body_parameters(spec.num_experts_per_tok) + attention
        return StepCost(median_low(times[1:]), self._weight_bytes(tokens), flop)

    def decode_steps(self, rows: int, adapters: int, params: SamplingParams) -> Iterator[Step]:
        """Runs the requests' first step, and yields their others."""
        handles, free = self._install(adapters), count()

        def new_blocks(start: int, end: int) -> list[int]:
            return list(islice(free, (_blocks(end) - _blocks(start)) * self._groups))

        added = [
            NewRequest(
                row, handles[row % adapters] if adapters else 0, params, cached_tokens=[1] * self._context
            )
            for row in range(rows)
        ]
        first = [
            StepRow(row, self._context, [row % 63 + 1], new_blocks(0, self._context + 1), True)
            for row in range(rows)
        ]
        self.runner.run(Step(first, added))
        for at in range(self._context + 1, self._context + self._steps):
            yield Step(
                [StepRow(row, at, [LAST_SAMPLED], new_blocks(at, at + 1), True) for row in range(rows)]
            )
        self.runner.run(Step(dropped_requests=range(rows), evicted_adapters=handles))

    def decode(self, rows: int, adapters: int) -> StepCost:
        """For one of many steps, each of which starts while the one before is running."""
        spec, ends = self._spec, []
        for step in self.decode_steps(rows, adapters, SamplingParams()):
            # It returns once the step before has ended.
            self.runner.start(step)
            ends.append(time.perf_counter())
        keys = rows * (self._context + self._steps / 2) * spec.num_layers * spec.num_kv_heads * spec.head_size
        moved = (
            self._weight_bytes(rows)
            + 2 * keys * self._card.dtype.itemsize
            + adapters * self._adapter.packed.nbytes
        )
        flop = 2 * rows * self._body_parameters(spec.num_experts_per_tok)
        return StepCost(median_low(end - start for start, end in pairwise(ends)), moved, flop)

    def _install(self, adapters: int) -> list[int]:
        handles = list(islice(self._handles, adapters))
        for handle in handles:
            self.runner.add_adapter(handle, self._adapter)
        self.runner.run(Step(installed_adapters=handles))
        return handles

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
        unread = self._body_parameters(spec.num_experts) - self._body_parameters(reached)
        return self._read_bytes - unread * self._card.dtype.itemsize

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


def _blocks(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
