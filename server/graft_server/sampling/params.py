"""How a request wants its tokens chosen. The protocol's `SamplingParams` documents the fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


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


@dataclass(frozen=True)
class Watermark:
    """The green share of the vocabulary, and what its logits gain."""

    gamma: float = 0.5
    delta: float = 2.0
