"""What kernels need to know about a step. A decode step reaches the device in one upload."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import BLOCK_SIZE
from graft_server.kernels.reference.adapter import ReferenceAdapter
from graft_server.kernels.reference.batch import ReferenceBatch
from graft_server.kernels.transfer import upload, upload_into
from graft_server.kernels.triton.adapter import FlatAdapter
from graft_server.kernels.triton.block_tables import BlockUpdate, DeviceBlockTables
from graft_server.kernels.triton.tables import (
    ADAPTER,
    BLOCK_TABLE,
    BLOCKS,
    COUNT,
    END,
    FIRST,
    GROUP_ADAPTER,
    GROUP_WORDS,
    ID,
    POSITION,
    PROMPT_LENGTH,
    SEQUENCE_WORDS,
    SPAN_WORDS,
    START,
    TOKEN_WORDS,
    Tables,
    cut,
)
from graft_server.kernels.triton.tiles import MIN_ROWS, Tiles

# A row with more tokens is a prefill chunk. One with fewer decodes, perhaps with draft tokens.
MAX_SHORT_ROW = 16


@dataclass
class SharedState:
    """What a back end's batches share."""

    device: torch.device
    tiles: Tiles
    # Up to the last that some layer on this device belongs to.
    cache_groups: int = 1
    has_recurrent_layers: bool = False
    # The most tokens in a span of a graph, which every layer's attention must take.
    span_tokens: int = MIN_ROWS
    # The tokens that the last step sampled.
    sampled_tokens: Tensor = field(init=False)
    block_tables: DeviceBlockTables = field(init=False)

    def __post_init__(self) -> None:
        self.sampled_tokens = torch.empty(0, dtype=torch.int64, device=self.device)
        self.block_tables = DeviceBlockTables(self.device)


class LongRow(NamedTuple):
    tokens: slice
    seq_len: int
    # [blocks, cache groups], on the device.
    blocks: Tensor


class TritonBatch:
    def __init__(self, batch: ForwardBatch[FlatAdapter], shared: SharedState) -> None:
        self._batch = batch
        self.shared = shared
        self.num_tokens = len(batch.token_ids)
        self.is_decode = self.num_tokens == len(batch.seq_lens)
        # Whether it stands for any step that a graph will replay. Then ops may use only `tables`.
        self.is_graph = False
        # These two let a step skip the modules that no adapter changes, and size its scratch memory.
        self.module_mask = self.rank = 0
        self.uneven = False
        for adapter in batch.adapters:
            self.module_mask |= adapter.module_mask
            self.uneven |= adapter.uneven
            if adapter.rank > self.rank:
                self.rank = adapter.rank
        self._uploads: dict[tuple[object, ...], Tensor] = {}

    @staticmethod
    def for_graph(shared: SharedState, tables: Tables, module_mask: int, rank: int) -> "TritonBatch":
        blank = TritonBatch(ForwardBatch(), shared)
        blank.is_graph, blank.is_decode, blank.tables = True, False, tables
        blank.num_tokens, blank.module_mask, blank.rank = len(tables.tokens), module_mask, rank
        return blank

    @cached_property
    def has_its_blocks(self) -> bool:
        return bool((self._seq_lens <= np.array(self._table_lengths, np.int64) * BLOCK_SIZE).all())

    @cached_property
    def tables(self) -> Tables:
        return self.write_tables()

    def write_tables(self, padded_to: int = 0, into: Tables | None = None) -> Tables:
        """With padding, every table has that many entries, whatever the rows."""
        shared, tokens = self.shared, self._token_entries(padded_to)
        spans = self._row_spans if padded_to or self.is_decode else self._row_spans[:0]
        by_adapter = np.arange(len(tokens))
        if self._batch.adapters:
            by_adapter[: self.num_tokens] = self._token_adapters.argsort(kind="stable")
        sequences = self._batch.sequences if shared.has_recurrent_layers else []
        sections = [
            tokens,
            spans if self.is_decode else cut(spans, shared.span_tokens, START.value),
            cut(self._adapter_groups, MIN_ROWS, FIRST.value),
            by_adapter,
            np.array(sequences, np.int64).reshape(-1, SEQUENCE_WORDS.value),
        ]
        shapes = [(max(padded_to, len(each)), *each.shape[1:]) for each in sections]
        widths = TOKEN_WORDS.value, SPAN_WORDS.value, GROUP_WORDS.value, 1, SEQUENCE_WORDS.value
        # Triton compiles anew for a pointer that is not a multiple of 16 bytes.
        sizes = [shape[0] * width for shape, width in zip(shapes, widths, strict=True)]
        *starts, fixed = accumulate((size + size % 2 for size in sizes), initial=0)

        # What follows the tables is used once: the tokens to fetch from the last step, and the new blocks.
        (places,) = (tokens[:, ID.value] < 0).nonzero()
        changes = [places, ~tokens[places, ID.value], self._blocks.indices, self._blocks.blocks]
        words = np.concatenate([np.zeros(fixed, np.int64), *changes])
        for start, section in zip(starts, sections, strict=True):
            words[start : start + section.size] = section.ravel()

        tables = into
        if not tables:
            room = max(len(words), fixed + 2 * padded_to * (1 + shared.cache_groups))
            whole = torch.empty(room, dtype=torch.int64, device=shared.device)
            views = [
                whole[at : at + n].view(shape) for at, n, shape in zip(starts, sizes, shapes, strict=True)
            ]
            tables = Tables(whole, views[0], views[0][:, ID.value], *views[1:])
        self._send(torch.from_numpy(words), fixed, list(map(len, changes)), tables)
        return tables

    def short_spans(self, max_tokens: int, of_every_row: bool = False) -> Tensor:
        if self.is_decode or self.is_graph:
            return self.tables.spans
        rows = self._row_spans
        chosen = rows if of_every_row else rows[~self._is_long]
        return self._once(("short", max_tokens, of_every_row), lambda: cut(chosen, max_tokens, START.value))

    def long_spans(self, max_tokens: int) -> Tensor:
        def spans() -> np.ndarray:
            pieces = cut(self._row_spans[self._is_long], max_tokens, START.value)
            # The longest sums start first, so that none is left running alone at the end.
            return pieces[np.argsort(-pieces[:, START.value], kind="stable")]

        return self._once(("long", max_tokens), spans)

    def long_rows(self) -> Iterator[LongRow]:
        groups, update = self.shared.cache_groups, self._written_blocks()
        for row in np.flatnonzero(self._is_long).tolist():
            first, tokens = update.firsts[row], slice(*self._batch.query_start_loc[row : row + 2])
            blocks = update.memory[first : first + self._table_lengths[row] * groups].view(-1, groups)
            yield LongRow(tokens, self._batch.seq_lens[row], blocks)

    @cached_property
    def prefill_scores(self) -> list[int]:
        """For each long row, its tokens times its keys."""
        return [] if self.is_decode else (self._query_lens * self._seq_lens)[self._is_long].tolist()

    def groups(self, max_tokens: int) -> Tensor:
        if max_tokens == MIN_ROWS or self.is_graph:
            return self.tables.groups
        return self._once(("groups", max_tokens), lambda: cut(self._adapter_groups, max_tokens, FIRST.value))

    @cached_property
    def tokens_per_adapter(self) -> int:
        """The most that one of them has."""
        return int(self._adapter_groups[:, COUNT.value].max(initial=0))

    def rank_within(self, modules: range) -> int:
        if self.is_graph or self.rank <= MIN_ROWS:
            return self.rank
        return int(self._module_ranks[modules.start : modules.stop].max(initial=0))

    @cached_property
    def reference(self) -> ReferenceBatch:
        """The same step for the reference's kernels."""
        device, token_ids = self.shared.device, self.tables.token_ids
        adapters = {
            ReferenceAdapter(adapter.tensors, device, copy=False): index
            for adapter, index in self._batch.adapters.items()
        }
        batch = ReferenceBatch(
            replace(cast("ForwardBatch[ReferenceAdapter]", self._batch), adapters=adapters), device
        )
        batch.token_ids = token_ids
        return batch

    def _send(self, words: Tensor, fixed: int, change_lengths: list[int], tables: Tables) -> None:
        spare = len(tables.whole) - len(words)
        if spare >= 0:
            parts = tables.whole.split_with_sizes([fixed, *change_lengths, spare])
            upload_into(words, tables.whole[: len(words)])
        else:
            # A request has joined with many blocks.
            parts = upload(words, self.shared.device).split_with_sizes([fixed, *change_lengths])
            tables.whole[:fixed].copy_(parts[0])
        _, places, sources, indices, blocks, *_ = parts
        if change_lengths[0]:
            tables.token_ids.index_copy_(0, places, self.shared.sampled_tokens.index_select(0, sources))
        if change_lengths[2]:
            self._blocks.memory.index_copy_(0, indices, blocks)

    def _once(self, key: tuple[object, ...], entries: Callable[[], np.ndarray]) -> Tensor:
        """A table that only some steps need, for all of their layers."""
        if key not in self._uploads:
            self._written_blocks()
            self._uploads[key] = upload(torch.from_numpy(entries()), self.shared.device)
        return self._uploads[key]

    def _written_blocks(self) -> BlockUpdate:
        """They travel with the tables."""
        _ = self.tables
        return self._blocks

    @cached_property
    def _table_lengths(self) -> list[int]:
        groups = self.shared.cache_groups
        return [len(tables[0]) if len(tables) >= groups else 0 for tables in self._batch.block_tables]

    @cached_property
    def _blocks(self) -> BlockUpdate:
        rows = self._batch.block_tables if self.has_its_blocks else []
        return self.shared.block_tables.update(
            rows, self._table_lengths[: len(rows)], self.shared.cache_groups
        )

    @cached_property
    def _seq_lens(self) -> np.ndarray:
        return np.array(self._batch.seq_lens, np.int64)

    @cached_property
    def _query_lens(self) -> np.ndarray:
        if self.is_decode:
            return np.ones(self.num_tokens, np.int64)
        return np.diff(np.array(self._batch.query_start_loc, np.int64))

    @cached_property
    def _is_long(self) -> np.ndarray:
        return self._query_lens > MAX_SHORT_ROW

    def _for_each_token(self, of_rows: np.ndarray) -> np.ndarray:
        return of_rows if self.is_decode else of_rows.repeat(self._query_lens, 0)

    @cached_property
    def _row_spans(self) -> np.ndarray:
        counts, update = self._query_lens, self._blocks
        spans = np.zeros((len(counts), SPAN_WORDS.value), np.int64)
        spans[:, FIRST.value], spans[:, COUNT.value] = counts.cumsum() - counts, counts
        spans[:, START.value], spans[:, END.value] = self._seq_lens - counts, self._seq_lens
        if update.firsts:
            offsets = np.array(update.firsts, np.int64) * update.memory.itemsize
            spans[:, BLOCKS.value] = offsets + update.memory.data_ptr()
        return spans

    @cached_property
    def _token_adapters(self) -> np.ndarray:
        """Zero is the base model, and the adapters follow."""
        return self._for_each_token(np.array(self._batch.adapter_indices, np.int64) + 1)

    @cached_property
    def _adapter_entries(self) -> np.ndarray:
        words = [word for each in self._batch.adapters for word in (each.address(), each.num_modules)]
        return np.array([0, 0, *words], np.int64).reshape(-1, 2)

    @cached_property
    def _adapter_groups(self) -> np.ndarray:
        """One for each adapter, however many tokens it has."""
        groups = np.empty((len(self._batch.adapters), GROUP_WORDS.value), np.int64)
        if len(groups):
            counts = np.bincount(self._token_adapters, minlength=len(groups) + 1)
            groups[:, FIRST.value], groups[:, COUNT.value] = counts.cumsum()[:-1], counts[1:]
            groups[:, GROUP_ADAPTER.value :] = self._adapter_entries[1:]
        return groups

    @cached_property
    def _module_ranks(self) -> np.ndarray:
        ranks = np.zeros(max(each.num_modules for each in self._batch.adapters), np.int32)
        for adapter in self._batch.adapters:
            own = ranks[: adapter.num_modules]
            np.maximum(own, adapter.module_ranks, out=own)
        return ranks

    def _token_entries(self, padded_to: int) -> np.ndarray:
        batch, spans = self._batch, self._row_spans
        entries = np.zeros((max(padded_to, self.num_tokens), TOKEN_WORDS.value), np.int64)
        entries[self.num_tokens :, BLOCK_TABLE.value] = -1
        real = entries[: self.num_tokens]
        real[:, ID.value], real[:, POSITION.value] = batch.token_ids, batch.positions
        real[:, BLOCK_TABLE.value] = self._for_each_token(spans[:, BLOCKS.value])
        real[:, PROMPT_LENGTH.value] = self._for_each_token(np.array(batch.prompt_lens, np.int64))
        if batch.adapters:
            real[:, ADAPTER.value :] = self._adapter_entries.take(self._token_adapters, 0)
        return entries
