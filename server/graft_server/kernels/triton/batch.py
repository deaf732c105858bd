"""What kernels need to know about a step's rows, as int64 tables on the device."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from graft_server.kernels.batch import BASE_MODEL, ForwardBatch
from graft_server.kernels.interface import BLOCK_SIZE
from graft_server.kernels.transfer import pinned, upload
from graft_server.kernels.triton.adapter import FlatAdapter
from graft_server.kernels.triton.tiles import MIN_ROWS, Tiles

# A token. BLOCK_TABLE is the address of its row's list of blocks. Padding has the address -1, and a token
# without an adapter has no modules.
ID, POSITION, BLOCK_TABLE, PROMPT_LENGTH, ADAPTER, NUM_MODULES, TOKEN_WORDS = map(tl.constexpr, range(7))
# A span: tokens of one row that attend together. END is the length of the row's sequence, and BLOCKS
# is the address of its list of blocks, so that no table has to be sized for the longest context.
FIRST, COUNT, START, END, BLOCKS, SPAN_WORDS = map(tl.constexpr, range(6))
# A group: tokens of one adapter. Their indices follow, and -1 fills the rest.
GROUP_ADAPTER, GROUP_NUM_MODULES, GROUP_TOKENS = map(tl.constexpr, range(3))
# A sequence, as in `SequenceSpan`, begins like a span. Padding has no tokens.
STATE_SLOT, SEQUENCE_WORDS = tl.constexpr(3), tl.constexpr(4)
PADDING = (0, 0, -1, 0, 0, 0)


class Tables(NamedTuple):
    # The others are views of this.
    whole: Tensor
    tokens: Tensor
    # A span for each row of one token.
    decodes: Tensor
    groups: Tensor
    # Empty unless some layer is recurrent.
    sequences: Tensor


@dataclass
class SharedState:
    """What a back end's batches share."""

    device: torch.device
    tiles: Tiles
    # The tokens that the last step sampled.
    sampled_tokens: Tensor
    # Up to the last that some layer on this device belongs to.
    cache_groups: int = 1
    has_recurrent_layers: bool = False


class TritonBatch:
    def __init__(self, batch: ForwardBatch[FlatAdapter], shared: SharedState) -> None:
        self._batch = batch
        self.shared = shared
        self.num_tokens = len(batch.token_ids)
        self.is_decode = self.num_tokens == len(batch.seq_lens)
        # These two let a step skip the modules that no adapter changes, and size its scratch memory.
        self.module_mask = self.rank = 0
        for adapter in batch.adapters:
            self.module_mask |= adapter.module_mask
            self.rank = max(self.rank, adapter.rank)
        self.uneven = any(adapter.uneven for adapter in batch.adapters)
        self.has_its_blocks = all(
            len(tables) >= shared.cache_groups and seq_len <= len(tables[0]) * BLOCK_SIZE
            for tables, seq_len in zip(batch.block_tables, batch.seq_lens, strict=True)
        )
        self._prefills: dict[int, Tensor | None] = {}

    @cached_property
    def tables(self) -> Tables:
        return self.write_tables()

    def write_tables(self, padded_to: int = 0, into: Tensor | None = None) -> Tables:
        """One copy to the device. With padding, every table has that many entries, whatever the rows."""
        tokens, decodes = self._token_entries(), list(self._spans(1, decode=True))
        group_tokens = self.shared.tiles.rows(MIN_ROWS, padded_to or self.num_tokens)
        groups = self._group_entries(group_tokens)
        sequences = (self._batch.sequences, padded_to) if self.shared.has_recurrent_layers else ([], 0)
        sections = [
            _table(tokens, PADDING, padded_to),
            _table(decodes, (0,) * SPAN_WORDS.value, padded_to),
            _table(groups, (0, 0, *[-1] * group_tokens), padded_to),
            _table([*sequences[0]], (0,) * SEQUENCE_WORDS.value, sequences[1]),
        ]
        # Triton compiles anew for a pointer that is not a multiple of 16 bytes.
        starts = list(accumulate((each.size + each.size % 2 for each in sections), initial=0))
        words = np.zeros(starts[-1], np.int64)
        for start, section in zip(starts, sections, strict=False):
            words[start : start + section.size] = section.ravel()
        device = self.shared.device
        whole = torch.empty(len(words), dtype=torch.int64, device=device) if into is None else into
        whole.copy_(pinned(torch.from_numpy(words), device), non_blocking=True)
        views = (
            whole[at : at + each.size].view(each.shape) for at, each in zip(starts, sections, strict=False)
        )
        tables = Tables(whole, *views)
        self._fetch_sampled(sections[0][:, ID.value], tables.tokens[:, ID.value])
        return tables

    def prefills(self, max_tokens: int) -> Tensor | None:
        """Spans for the rows of several tokens, if there are any."""
        if max_tokens not in self._prefills:
            # The longest sums start first, so that none is left running alone at the end.
            spans = sorted(self._spans(max_tokens, decode=False), key=lambda span: -span[START.value])
            self._prefills[max_tokens] = upload(torch.tensor(spans), self.shared.device) if spans else None
        return self._prefills[max_tokens]

    @cached_property
    def _blocks(self) -> Tensor:
        """[the rows' blocks end to end, cache groups], so that one address serves all groups of a row."""
        rows = self._batch.block_tables if self.has_its_blocks else []
        blocks = np.empty((sum(len(tables[0]) for tables in rows), self.shared.cache_groups), np.int32)
        for group in range(self.shared.cache_groups):
            blocks[:, group] = np.fromiter(chain.from_iterable(tables[group] for tables in rows), np.int32)
        return upload(torch.from_numpy(blocks), self.shared.device)

    @cached_property
    def _rows(self) -> list[tuple[int, int, int]]:
        """The first token of each, the end of its tokens, and the address of its blocks."""
        rows, address = [], self._blocks.data_ptr()
        entry_bytes = self._blocks.itemsize * self.shared.cache_groups
        for (first, end), tables in zip(
            pairwise(self._batch.query_start_loc), self._batch.block_tables, strict=True
        ):
            rows.append((first, end, address))
            if self.has_its_blocks:
                address += entry_bytes * len(tables[0])
        return rows

    def _spans(self, max_tokens: int, decode: bool) -> Iterator[tuple[int, ...]]:
        for (first, end, address), seq_len in zip(self._rows, self._batch.seq_lens, strict=True):
            for token in range(first, end, max_tokens) if (end - first == 1) == decode else ():
                yield token, min(max_tokens, end - token), seq_len - (end - token), seq_len, address

    def _token_entries(self) -> list[tuple[int, ...]]:
        batch = self._batch
        adapters = {index: (each.address(), each.num_modules) for each, index in batch.adapters.items()}
        adapters[BASE_MODEL] = (0, 0)
        rows = zip(self._rows, batch.prompt_lens, batch.adapter_indices, strict=True)
        return [
            (batch.token_ids[token], batch.positions[token], address, prompt_len, *adapters[index])
            for (first, end, address), prompt_len, index in rows
            for token in range(first, end)
        ]

    def _group_entries(self, size: int) -> list[tuple[int, ...]]:
        members: list[list[int]] = [[] for _ in self._batch.adapters]
        for (first, end, _), index in zip(self._rows, self._batch.adapter_indices, strict=True):
            if index != BASE_MODEL:
                members[index] += range(first, end)
        return [
            (adapter.address(), adapter.num_modules, *(tokens[first : first + size] + [-1] * size)[:size])
            for adapter, tokens in zip(self._batch.adapters, members, strict=True)
            for first in range(0, len(tokens), size)
        ]

    def _fetch_sampled(self, host_ids: np.ndarray, ids: Tensor) -> None:
        (places,) = np.nonzero(host_ids < 0)
        if len(places):
            pairs = upload(torch.from_numpy(np.stack([places, ~host_ids[places]])), ids.device)
            ids.index_copy_(0, pairs[0], self.shared.sampled_tokens.index_select(0, pairs[1]))


def _table(entries: list[tuple[int, ...]], padding: tuple[int, ...], padded_to: int) -> np.ndarray:
    return np.array(entries + [padding] * (padded_to - len(entries)), np.int64).reshape(-1, len(padding))
