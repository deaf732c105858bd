"""What the sampler takes and gives for one row of logits."""

from collections.abc import Sequence
from dataclasses import dataclass

from graft_server.sampling.params import SamplingParams


@dataclass(slots=True)
class SamplingPosition:
    params: SamplingParams
    # All of the request's tokens so far.
    tokens: Sequence[int]
    prompt_length: int
    # The token to score under the model's own distribution, or None to choose one.
    target: int | None = None
    token_bitmask: bytes | None = None


@dataclass(slots=True)
class TokenOutput:
    token: int
    # NaN if the logits were no distribution.
    logprob: float
    top_logprobs: list[tuple[int, float]]
    # Of a scored token: how many are at least as likely.
    rank: int | None = None
