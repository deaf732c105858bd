"""From the hidden states of chosen tokens to their logits, each with its own adapter."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import Adapter, Batch, Weight
from graft_server.kernels.transfer import upload
from graft_server.layers.binder import Binder
from graft_server.layers.vocabulary import ParallelLmHead
from graft_server.spec.model import ModelSpec

# Positions whose logits are held at once. From this many on, a GPU loses little by reading the head again.
LOGIT_TILE, GPU_LOGIT_TILE = 96, 256


class HeadAdapter(Protocol):
    """As much of a `LoadedAdapter` as the head reads."""

    @property
    def packed(self) -> Adapter: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def changes_head(self) -> bool: ...
    @property
    def row_biases(self) -> Tensor | None: ...


class PreparedTile(NamedTuple):
    """Positions whose logits are computed together. It can serve one step after another."""

    # A view of their hidden states, or else their indices.
    source: Tensor
    are_states: bool
    batch: Batch
    # Runs of rows, each with its adapter if that has a head of its own.
    runs: list[tuple[range, HeadAdapter | None]]


class LogitsHead:
    def __init__(
        self, binder: Binder, spec: ModelSpec, head: ParallelLmHead, weight: Weight, hidden_states: Tensor
    ) -> None:
        self._kernels, self._spec, self._states = binder.kernels, spec, hidden_states
        self._tile = tile = LOGIT_TILE if binder.kernels.device.type == "cpu" else GPU_LOGIT_TILE
        self._chosen = binder.buffer("chosen states", spec.hidden_size, rows=tile)
        self._logits = binder.buffer("logits", spec.vocab_size, rows=tile)
        self._project = binder.kernels.sequence(head.bind(binder, weight, self._chosen, self._logits))
        # The first n rows of each. Slicing anew would cost every step several microseconds.
        self._first_chosen = [self._chosen[:n] for n in range(tile + 1)]
        self._first_logits = [self._logits[:n] for n in range(tile + 1)]

    def compute_logits(
        self, tokens: Sequence[int], adapters: Sequence[HeadAdapter | None]
    ) -> Iterator[Tensor]:
        """For tokens of the last pass, by their place in it. Comes in runs of rows of one width."""
        return self.run(self.prepare(tokens, adapters))

    def compute_logits_of(self, states: Tensor, adapters: Sequence[HeadAdapter | None]) -> Iterator[Tensor]:
        """The same, for states other than the last pass's."""
        tiles = self.prepare(range(len(states)), adapters)
        return self.run(
            [tile._replace(source=own) for tile, own in zip(tiles, states.split(self._tile), strict=True)]
        )

    def prepare(self, tokens: Sequence[int], adapters: Sequence[HeadAdapter | None]) -> list[PreparedTile]:
        tiles = (slice(first, first + self._tile) for first in range(0, len(tokens), self._tile))
        return [self._prepare_tile(tokens[tile], adapters[tile]) for tile in tiles]

    def run(self, tiles: Sequence[PreparedTile]) -> Iterator[Tensor]:
        cap = self._spec.final_logit_softcapping
        for tile in tiles:
            chosen = self._first_chosen[tile.batch.num_tokens]
            if tile.are_states:
                chosen.copy_(tile.source)
            else:
                torch.index_select(self._states, 0, tile.source, out=chosen)
            self._project(tile.batch)
            for rows, adapter in tile.runs:
                logits = self._logits[rows.start : rows.stop] if rows.start else self._first_logits[rows.stop]
                if adapter:
                    logits = torch.nn.functional.pad(logits, (0, adapter.vocab_size - self._spec.vocab_size))
                    self._kernels.overwrite_logits(chosen[rows.start : rows.stop], adapter.packed, logits)
                    if adapter.row_biases is not None:
                        logits += upload(adapter.row_biases, logits.device)
                yield logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def profile_run(self, positions: int) -> None:
        """With the copies that the sampler takes for raw and for top logprobs."""
        positions = min(positions, self._tile)
        for logits in self.compute_logits([0] * positions, [None] * positions):
            logits.new_empty(2, *logits.shape)

    def _prepare_tile(self, tokens: Sequence[int], adapters: Sequence[HeadAdapter | None]) -> PreparedTile:
        batch = self._kernels.prepare_batch(
            ForwardBatch.one_token_each([each.packed if each else None for each in adapters])
        )
        rows, runs = range(0), []
        for adapter, run in groupby([each if each and each.changes_head else None for each in adapters]):
            rows = range(rows.stop, rows.stop + len(list(run)))
            runs.append((rows, adapter))
        if isinstance(tokens, range) and tokens.step == 1:
            return PreparedTile(self._states[tokens.start : tokens.stop], True, batch, runs)
        # Through numpy, which is quicker for short lists.
        indices = upload(torch.from_numpy(np.array(tokens, np.int64)), self._kernels.device)
        return PreparedTile(indices, False, batch, runs)
