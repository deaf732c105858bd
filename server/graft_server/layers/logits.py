"""From the hidden states of chosen tokens to their logits, each with its own adapter."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import Adapter, Weight
from graft_server.kernels.transfer import upload
from graft_server.layers.binder import Binder
from graft_server.layers.vocabulary import ParallelLmHead
from graft_server.spec.model import ModelSpec

# Positions whose logits are held at once.
LOGIT_TILE = 96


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


class LogitsHead:
    def __init__(
        self, binder: Binder, spec: ModelSpec, head: ParallelLmHead, weight: Weight, hidden_states: Tensor
    ) -> None:
        self._kernels, self._spec, self._states = binder.kernels, spec, hidden_states
        self._chosen = binder.buffer("chosen states", spec.hidden_size, rows=LOGIT_TILE)
        self._logits = binder.buffer("logits", spec.vocab_size, rows=LOGIT_TILE)
        self._project = binder.kernels.sequence(head.bind(binder, weight, self._chosen, self._logits))
        # The first n rows of each. Slicing anew would cost every step several microseconds.
        self._first_chosen = [self._chosen[:n] for n in range(LOGIT_TILE + 1)]
        self._first_logits = [self._logits[:n] for n in range(LOGIT_TILE + 1)]

    def compute_logits(
        self, tokens: Sequence[int], adapters: Sequence[HeadAdapter | None]
    ) -> Iterator[Tensor]:
        """For tokens of the last pass, by their place in it. Comes in runs of rows of one width."""
        for first in range(0, len(tokens), LOGIT_TILE):
            tile = slice(first, first + LOGIT_TILE)
            yield from self._tile_logits(tokens[tile], adapters[tile])

    def _tile_logits(self, tokens: Sequence[int], adapters: Sequence[HeadAdapter | None]) -> Iterator[Tensor]:
        # Through numpy, which is quicker for short lists.
        index = upload(torch.from_numpy(np.array(tokens, np.int64)), self._kernels.device)
        torch.index_select(self._states, 0, index, out=self._first_chosen[len(tokens)])
        batch = ForwardBatch.one_token_each([each.packed if each else None for each in adapters])
        self._project(self._kernels.prepare_batch(batch))
        rows = slice(0, 0)
        for adapter, run in groupby(adapters, key=lambda each: each if each and each.changes_head else None):
            rows = slice(rows.stop, rows.stop + len(list(run)))
            logits = self._logits[rows] if rows.start else self._first_logits[rows.stop]
            if adapter:
                logits = torch.nn.functional.pad(logits, (0, adapter.vocab_size - self._spec.vocab_size))
                self._kernels.overwrite_logits(self._chosen[rows], adapter.packed, logits)
                if adapter.row_biases is not None:
                    logits += upload(adapter.row_biases, logits.device)
            cap = self._spec.final_logit_softcapping
            yield logits.div_(cap).tanh_().mul_(cap) if cap else logits
