"""The one description of a step, which the runner builds and every back end reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from torch import Tensor

AdapterT = TypeVar("AdapterT")

# A sequence's block ids, for each cache group. All groups have the same number. A back end may remember
# tables by their identity, so between steps they can only be appended to.
BlockTables: TypeAlias = Sequence[Sequence[int]]

BASE_MODEL = -1


class SequenceSpan(NamedTuple):
    """A sequence's tokens in a step."""

    first_token: int
    length: int
    # The position of the first.
    start: int
    state_slot: int


class BidirectionalSpan(NamedTuple):
    """An image whose tokens attend to each other both ways."""

    first_token: int
    length: int
    # The position of the first.
    start: int
    block_tables: BlockTables


class CrossAttentionRow(NamedTuple):
    """Tokens of one sequence that attend to the same images."""

    tokens: "slice[int, int]"
    # For each image: [layers, keys and values, KV heads, patches, head size].
    key_values: Sequence[Tensor]
    is_before_images: bool


@dataclass(slots=True)
class ImageBatch:
    """What images add to a step. Tokens go by their indices in it."""

    # For each image, its tokens and their [tokens, 1 + deepstack layers, hidden size] features.
    embeddings: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    # Tokens that RoPE rotates by other positions than their own, and the time, height and width of each.
    mrope_tokens: list[int] = field(default_factory=list)
    mrope_positions: list[tuple[int, int, int]] = field(default_factory=list)
    bidirectional_spans: list[BidirectionalSpan] = field(default_factory=list)
    cross_attention_rows: list[CrossAttentionRow] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.embeddings or self.mrope_tokens or self.cross_attention_rows)


@dataclass(slots=True)
class ForwardBatch(Generic[AdapterT]):
    """A step's tokens end to end, in rows. A row is consecutive tokens of one sequence and one adapter.

    Back ends read the fields by name, so a new one touches only the kernels that need it.
    """

    # For each token. An async back end also takes ~n for the token that `sample` last kept at n.
    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)

    # Row r has tokens [query_start_loc[r], query_start_loc[r + 1]).
    query_start_loc: list[int] = field(default_factory=lambda: [0])
    # For each row. Its sequence's length counts the row's own tokens.
    seq_lens: list[int] = field(default_factory=list)
    # Some kinds of RoPE depend on these.
    prompt_lens: list[int] = field(default_factory=list)
    block_tables: list[BlockTables] = field(default_factory=list)
    # Into `adapters`, or BASE_MODEL.
    adapter_indices: list[int] = field(default_factory=list)
    state_slots: list[int] = field(default_factory=list)

    # Each of the step's adapters with its index, in that order.
    adapters: dict[AdapterT, int] = field(default_factory=dict)
    # The indices of the tokens whose type is 1, as those of a pair's second text are for BERT.
    second_segment_tokens: list[int] = field(default_factory=list)
    # The decoder's own ops read this, and no back end does.
    images: ImageBatch | None = None

    @staticmethod
    def one_token_each(adapters: Sequence[AdapterT | None]) -> "ForwardBatch[AdapterT]":
        """For ops that read nothing of a token but its adapter."""
        known: dict[AdapterT, int] = {}
        indices = [BASE_MODEL if each is None else known.setdefault(each, len(known)) for each in adapters]
        rows = len(indices)
        zeros = [0] * rows
        return ForwardBatch(
            zeros, zeros, [*range(rows + 1)], [1] * rows, zeros, [()] * rows, indices, zeros, known
        )

    def add_row(
        self,
        token_ids: Sequence[int],
        start: int,
        block_tables: BlockTables = (),
        adapter: AdapterT | None = None,
        prompt_len: int = 0,
        state_slot: int = 0,
    ) -> None:
        seq_len, known = start + len(token_ids), self.adapters
        self.token_ids += token_ids
        self.positions += range(start, seq_len)
        self.query_start_loc.append(len(self.token_ids))
        self.seq_lens.append(seq_len)
        self.prompt_lens.append(prompt_len)
        self.block_tables.append(block_tables)
        self.state_slots.append(state_slot)
        self.adapter_indices.append(BASE_MODEL if adapter is None else known.setdefault(adapter, len(known)))

    @property
    def query_lens(self) -> list[int]:
        return [end - first for first, end in pairwise(self.query_start_loc)]

    @property
    def sequences(self) -> list[SequenceSpan]:
        """For recurrent layers. A sequence has two rows where its adapter starts, and one state."""
        spans: list[SequenceSpan] = []
        for (first, end), slot in zip(pairwise(self.query_start_loc), self.state_slots, strict=True):
            if spans and spans[-1].state_slot == slot:
                spans[-1] = spans[-1]._replace(length=end - spans[-1].first_token)
            else:
                spans.append(SequenceSpan(first, end - first, self.positions[first], slot))
        return spans
