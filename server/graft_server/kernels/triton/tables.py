"""The layout of the int64 tables that tell kernels of a step, and how the host fills them."""

from typing import NamedTuple

import numpy as np
import triton.language as tl
from torch import Tensor

# A token. BLOCK_TABLE is the address of its row's list of blocks. Padding has the address -1, and a token
# without an adapter has no modules.
ID, POSITION, BLOCK_TABLE, PROMPT_LENGTH, ADAPTER, NUM_MODULES, TOKEN_WORDS = map(tl.constexpr, range(7))
# A span: tokens of one row that attend together. END is the length of the row's sequence, and BLOCKS
# is the address of its list of blocks, so that no table has to be sized for the longest context.
FIRST, COUNT, START, END, BLOCKS, SPAN_WORDS = map(tl.constexpr, range(6))
# A group of one adapter's tokens begins like a span, but counts in `Tables.by_adapter`.
GROUP_ADAPTER, GROUP_NUM_MODULES, GROUP_WORDS = map(tl.constexpr, range(2, 5))
# A sequence, as in `SequenceSpan`, begins like a span too. In all three, padding has no tokens.
STATE_SLOT, SEQUENCE_WORDS = tl.constexpr(3), tl.constexpr(4)


class Tables(NamedTuple):
    # The others are views of this.
    whole: Tensor
    tokens: Tensor
    # A column of `tokens`.
    token_ids: Tensor
    # Of every row in a graph or in a decode step, and otherwise empty.
    spans: Tensor
    groups: Tensor
    # Every token's index: those without an adapter, each adapter's, and then the padding.
    by_adapter: Tensor
    # Empty unless some layer is recurrent.
    sequences: Tensor


def cut(entries: np.ndarray, max_tokens: int, advancing: int) -> np.ndarray:
    """Cuts spans or groups into pieces. Column `advancing`, like FIRST, counts on from piece to piece."""
    counts = entries[:, COUNT.value]
    if not len(counts) or counts.max() <= max_tokens:
        return entries
    numbers = -(-counts // max_tokens)
    pieces = entries.repeat(numbers, 0)
    offsets = (np.arange(len(pieces)) - (numbers.cumsum() - numbers).repeat(numbers)) * max_tokens
    pieces[:, COUNT.value] = np.minimum(pieces[:, COUNT.value] - offsets, max_tokens)
    for column in {FIRST.value, advancing}:
        pieces[:, column] += offsets
    return pieces
