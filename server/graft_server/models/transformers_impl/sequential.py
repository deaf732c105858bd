"""The slow way: each request runs alone, and keeps transformers' own cache object in its state slot."""

from dataclasses import dataclass, field
from enum import Enum
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import Adapter
from graft_server.models.transformers_impl.executor import LoadedNetwork
from graft_server.models.transformers_impl.spec import MAX_SCORES


class CacheUse(Enum):
    """How far a model's cache can be trusted, from the most to the least."""

    CHUNKS = "own cache"
    # Much code takes several tokens only at the start of a sequence, as `generate` gives them.
    SINGLE_TOKENS = "own cache for decode"
    NONE = "no cache"


@dataclass
class _Sequence:
    tokens: list[int] = field(default_factory=list)
    cache: Any = None


class SequentialExecutor:
    def __init__(
        self, network: LoadedNetwork, cache_use: CacheUse, gives_positions: bool, heads: int
    ) -> None:
        """Most models count positions by their cache, some from an offset. Others must be told."""
        self._gives_positions = gives_positions
        self._network, self.cache_use, self._heads = network, cache_use, heads
        # By state slot.
        self._sequences: dict[int, _Sequence] = {}

    def run(self, batch: ForwardBatch[Adapter]) -> Tensor:
        adapters = {index: adapter for adapter, index in batch.adapters.items()}
        states = []
        for row, (first, end) in enumerate(pairwise(batch.query_start_loc)):
            slot, start = batch.state_slots[row], batch.positions[first]
            if start == 0:
                self._sequences[slot] = _Sequence()
            sequence = self._sequences[slot]
            if start != len(sequence.tokens):
                raise ValueError("a row does not go on from its state slot")
            sequence.tokens += batch.token_ids[first:end]
            adapter = adapters.get(batch.adapter_indices[row])
            states.append(self._advance(sequence, start, adapter, batch.prompt_lens[row]))
        return torch.cat(states)

    def drop_state(self, slot: int) -> None:
        self._sequences.pop(slot, None)

    def _advance(self, sequence: _Sequence, start: int, adapter: Adapter | None, prompt_len: int) -> Tensor:
        end, use = len(sequence.tokens), self.cache_use
        first, piece = start, end
        if use is CacheUse.CHUNKS:
            # transformers' attention holds all of a piece's scores at once.
            piece = max(1, MAX_SCORES // (self._heads * end))
        elif use is CacheUse.NONE or end - start > 1:
            first, sequence.cache = 0, None
        states = []
        for position in range(first, end, piece):
            batch: ForwardBatch[Adapter] = ForwardBatch()
            batch.add_row(sequence.tokens[position : position + piece], position, (), adapter, prompt_len)
            positions = batch.positions if self._gives_positions else None
            result = self._network.run(
                batch, positions=positions, use_cache=use is not CacheUse.NONE, cache=sequence.cache
            )
            if use is not CacheUse.NONE:
                if result.cache is None:
                    raise ValueError("it returns no cache")
                sequence.cache = result.cache
            states.append(result.states)
        return torch.cat(states)[start - first :]
