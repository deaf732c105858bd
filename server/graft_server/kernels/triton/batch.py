"""What kernels need to know about a step's rows, as int64 tables on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from graft_server.kernels.interface import BLOCK_SIZE, Row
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
PADDING = (0, 0, -1, 0, 0, 0)


class Tables(NamedTuple):
    # The others are views of this.
    whole: Tensor
    tokens: Tensor
    # A span for each row of one token.
    decodes: Tensor
    groups: Tensor


@dataclass
class SharedState:
    """What a back end's batches share."""

    device: torch.device
    tiles: Tiles
    # The tokens that the last step sampled.
    sampled_tokens: Tensor
    cache_groups: int = 1


class TritonBatch:
    def __init__(self, rows: Sequence[Row], shared: SharedState) -> None:
        self.rows = rows
        self.shared = shared
        *self._firsts, self.tokens = accumulate((len(row.tokens) for row in rows), initial=0)
        # These two let a step skip the modules that no adapter changes, and size its scratch memory.
        self.module_mask = self.rank = 0
        self._adapters: dict[FlatAdapter, list[int]] = {}
        for first, row in zip(self._firsts, rows, strict=True):
            if row.adapter:
                self._adapters.setdefault(row.adapter, []).extend(range(first, first + len(row.tokens)))
                self.module_mask, self.rank = (
                    self.module_mask | row.adapter.module_mask,
                    max(self.rank, row.adapter.rank),
                )
        self.has_its_blocks = all(_has_its_blocks(row, shared.cache_groups) for row in rows)
        self._prefills: dict[int, Tensor | None] = {}

    @cached_property
    def tables(self) -> Tables:
        return self.write_tables()

    def write_tables(self, padded_to: int = 0, into: Tensor | None = None) -> Tables:
        """One copy to the device. With padding, every table has that many entries, whatever the rows."""
        tokens, decodes = self._token_entries(), list(self._spans(1, decode=True))
        group_tokens = self.shared.tiles.rows(MIN_ROWS, padded_to or self.tokens)
        groups = self._group_entries(group_tokens)
        sections = [
            _table(tokens, PADDING, padded_to),
            _table(decodes, (0,) * SPAN_WORDS.value, padded_to),
            _table(groups, (0, 0, *[-1] * group_tokens), padded_to),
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
        blocks = np.fromiter(chain.from_iterable(row.blocks for row in self.rows), np.int32)
        return upload(torch.from_numpy(blocks), self.shared.device)

    def _spans(self, max_tokens: int, decode: bool) -> Iterator[tuple[int, ...]]:
        address = self._blocks.data_ptr()
        for first, row in zip(self._firsts, self.rows, strict=True):
            length = len(row.tokens)
            for done in range(0, length, max_tokens) if (length == 1) == decode else ():
                count = min(max_tokens, length - done)
                yield first + done, count, row.start + done, row.start + length, address
            address += self._blocks.itemsize * len(row.blocks)

    def _token_entries(self) -> list[tuple[int, ...]]:
        entries, address = [], self._blocks.data_ptr()
        for row in self.rows:
            adapter = (row.adapter.address(), row.adapter.num_modules) if row.adapter else (0, 0)
            for position, token in enumerate(row.tokens, row.start):
                entries.append((token, position, address, row.prompt_length, *adapter))
            address += self._blocks.itemsize * len(row.blocks)
        return entries

    def _group_entries(self, size: int) -> list[tuple[int, ...]]:
        return [
            (adapter.address(), adapter.num_modules, *(tokens[first : first + size] + [-1] * size)[:size])
            for adapter, tokens in self._adapters.items()
            for first in range(0, len(tokens), size)
        ]

    def _fetch_sampled(self, host_ids: np.ndarray, ids: Tensor) -> None:
        (places,) = np.nonzero(host_ids < 0)
        if len(places):
            pairs = upload(torch.from_numpy(np.stack([places, ~host_ids[places]])), ids.device)
            ids.index_copy_(0, pairs[0], self.shared.sampled_tokens.index_select(0, pairs[1]))


def _has_its_blocks(row: Row, groups: int) -> bool:
    return row.start + len(row.tokens) <= len(row.blocks) // groups * BLOCK_SIZE


def _table(entries: list[tuple[int, ...]], padding: tuple[int, ...], padded_to: int) -> np.ndarray:
    return np.array(entries + [padding] * (padded_to - len(entries)), np.int64).reshape(-1, len(padding))
