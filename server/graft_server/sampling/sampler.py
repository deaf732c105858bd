"""Applies each position's controls to its logits, and chooses or scores its token."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import blake2b

from torch import Tensor

from graft_server.kernels.interface import Kernels, Narrowing
from graft_server.sampling import logits_processors
from graft_server.sampling.params import Sampling, Watermark

GREEDY = -1.0


@dataclass(slots=True)
class Position:
    sampling: Sampling
    # All of the request's tokens so far.
    tokens: Sequence[int]
    prompt_length: int
    # The token to score under the model's own distribution, or None to choose one.
    target: int | None = None
    allowed: bytes | None = None

    @property
    def reads_logits(self) -> bool:
        """Whether its outcome holds more than the pick."""
        return self.target is not None or self.sampling.raw_logprobs or self.sampling.top_logprobs > 0


@dataclass(slots=True)
class Outcome:
    token: int
    # NaN if the logits were no distribution.
    logprob: float
    top_logprobs: list[tuple[int, float]]


def quantile(seed: int, position: int) -> float:
    """Uniform in [0, 1) and free of state, so a seeded request repeats in any batch and after a restart."""
    digest = blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return math.ldexp(int.from_bytes(digest, "little") >> 11, -53)


class Sampler:
    def __init__(self, kernels: Kernels, watermark: Watermark) -> None:
        self._kernels = kernels
        self._watermark = watermark

    def __call__(self, logits: Tensor, positions: Sequence[Position]) -> list[Outcome]:
        return self.start(logits, positions)()

    def start(
        self, logits: Tensor, positions: Sequence[Position], keep_at: int | None = None
    ) -> Callable[[], list[Outcome]]:
        """Changes the logits, of which each position has a row. Calling the result waits for the device."""
        choosing = [(row, each) for row, each in enumerate(positions) if each.target is None]
        raw = {row: logits[row : row + 1].clone() for row, each in choosing if each.sampling.raw_logprobs}
        self._apply_controls(logits, choosing)
        quantiles = [GREEDY] * len(positions)
        for row, each in choosing:
            if each.sampling.do_sample:
                quantiles[row] = quantile(each.sampling.seed, len(each.tokens))
        picks = self._kernels.pick(logits, quantiles, keep_at)
        if not any(each.reads_logits for each in positions):
            return lambda: [Outcome(token, logit - normalizer, []) for token, logit, normalizer in picks()]

        # The next step overwrites the logits, so these cannot wait.
        outcomes = []
        for row, (token, logit, normalizer) in enumerate(picks()):
            position, reported = positions[row], logits[row]
            if position.target is not None:
                token, logit = position.target, float(reported[position.target])
            elif row in raw and not math.isnan(normalizer):
                reported = raw[row][0]
                logit, normalizer = float(reported[token]), self._kernels.pick(raw[row], [GREEDY])()[0][2]
            top_logprobs = _likeliest(reported, normalizer, position.sampling.top_logprobs)
            outcomes.append(Outcome(token, logit - normalizer, top_logprobs))
        return lambda: outcomes

    def _apply_controls(self, logits: Tensor, choosing: Sequence[tuple[int, Position]]) -> None:
        narrowings, masks = [], {}
        for row, position in choosing:
            sampling = position.sampling
            if sampling.watermark:
                logits_processors.add_watermark(logits[row], position.tokens[-1], self._watermark)
            if sampling.repetition_penalty not in (0, 1):
                logits_processors.penalize_repetition(
                    logits[row], position.tokens, sampling.repetition_penalty
                )
            if sampling.frequency_penalty or sampling.presence_penalty:
                logits_processors.penalize_counts(
                    logits[row], position.tokens, position.prompt_length, sampling
                )
            if sampling.logit_bias:
                logits_processors.add_bias(logits[row], sampling.logit_bias)
            if len(position.tokens) - position.prompt_length < sampling.min_tokens:
                logits_processors.add_bias(logits[row], dict.fromkeys(sampling.end_tokens, -math.inf))
            if position.allowed is not None:
                masks[row] = position.allowed
            cuts = min(sampling.top_k, logits.shape[1]), sampling.top_p, sampling.min_p, sampling.typical_p
            if sampling.temperature not in (0, 1) or any(cuts):
                narrowings.append(Narrowing(row, sampling.temperature, *cuts))
        if masks:
            self._kernels.keep_allowed(logits, masks)
        if narrowings:
            self._kernels.narrow(logits, narrowings)


def _likeliest(logits: Tensor, normalizer: float, count: int) -> list[tuple[int, float]]:
    if not count:
        return []
    values, tokens = logits.topk(min(count, len(logits)))
    pairs = zip(tokens.tolist(), values.tolist(), strict=True)
    return [(token, value - normalizer) for token, value in pairs if math.isfinite(value - normalizer)]
