"""Graft's entry in transformers' `AttentionInterface`, which hands each call to the pass that is running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

# transformers builds no mask for a name that only the first interface has.
WITHOUT_MASKS, WITH_MASKS = "graft", "graft_with_masks"


class AttentionCall(NamedTuple):
    # Each is [1, heads, tokens, features].
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    options: dict[str, Any]


# Gives [1, tokens, heads, features].
Attend = Callable[[AttentionCall], Tensor]
_attend: ContextVar[Attend] = ContextVar("attend")


@contextmanager
def attending_with(attend: Attend) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return _attend.get()(AttentionCall(query, key, value, attention_mask, options)), None


def _explicit_mask(**arguments: Any) -> Any:
    arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return sdpa_mask(**arguments)


AttentionInterface.register(WITHOUT_MASKS, _attention)
AttentionInterface.register(WITH_MASKS, _attention)
AttentionMaskInterface.register(WITH_MASKS, _explicit_mask)
