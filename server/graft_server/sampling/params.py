"""How a request wants its tokens chosen. The protocol's `SamplingParams` documents the fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class ThinkingBudget:
    tokens: int
    open: list[int]
    close: list[int]


@dataclass(frozen=True)
class SamplingParams:
    do_sample: bool = False
    seed: int = 0
    temperature: float = 0
    top_k: int = 0
    top_p: float = 0
    min_p: float = 0
    typical_p: float = 0
    repetition_penalty: float = 0
    frequency_penalty: float = 0
    presence_penalty: float = 0
    openai_penalties: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    watermark: bool = False
    top_logprobs: int = 0
    raw_logprobs: bool = False
    min_tokens: int = 0
    end_tokens: Sequence[int] = ()
    allowed_tokens: Sequence[int] = ()
    bad_words: Sequence[list[int]] = ()
    thinking_budget: ThinkingBudget | None = None
    logprob_tokens: Sequence[int] = ()

    @cached_property
    def has_processors(self) -> bool:
        has_penalties = (
            self.repetition_penalty not in (0, 1) or self.frequency_penalty or self.presence_penalty
        )
        has_rules = self.min_tokens or self.allowed_tokens or self.bad_words or self.thinking_budget
        return bool(has_penalties or has_rules or self.logit_bias or self.watermark)

    @cached_property
    def lists_logprobs(self) -> bool:
        return bool(self.top_logprobs or self.logprob_tokens)

    @cached_property
    def has_filters(self) -> bool:
        return self.temperature not in (0, 1) or any((self.top_k, self.top_p, self.min_p, self.typical_p))

    @cached_property
    def is_plain(self) -> bool:
        """Whether it takes the likeliest token of the logits as they are, and reports only that."""
        return not (self.do_sample or self.has_processors or self.has_filters or self.lists_logprobs)


@dataclass(frozen=True)
class Watermark:
    """The green share of the vocabulary, and what its logits gain."""

    gamma: float = 0.5
    delta: float = 2.0
