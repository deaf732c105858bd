"""Applies each position's parameters to its logits, and samples or scores its token."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import blake2b

from torch import Tensor

from graft_server.kernels.interface import Kernels, LogitsFilter
from graft_server.sampling import logits_processors
from graft_server.sampling.params import SamplingParams, Watermark

GREEDY = -1.0


@dataclass(slots=True)
class SamplingPosition:
    params: SamplingParams
    # All of the request's tokens so far.
    tokens: Sequence[int]
    prompt_length: int
    # The token to score under the model's own distribution, or None to choose one.
    target: int | None = None
    token_bitmask: bytes | None = None

    @property
    def reads_logits(self) -> bool:
        """Whether its output holds more than the sampled token."""
        return self.target is not None or self.params.raw_logprobs or self.params.top_logprobs > 0


@dataclass(slots=True)
class TokenOutput:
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

    def __call__(self, logits: Tensor, positions: Sequence[SamplingPosition]) -> list[TokenOutput]:
        return self.start(logits, positions)()

    def start(
        self, logits: Tensor, positions: Sequence[SamplingPosition], keep_at: int | None = None
    ) -> Callable[[], list[TokenOutput]]:
        """Changes the logits, of which each position has a row. Calling the result waits for the device."""
        sampled = [(row, each) for row, each in enumerate(positions) if each.target is None]
        raw = {row: logits[row : row + 1].clone() for row, each in sampled if each.params.raw_logprobs}
        self._process_logits(logits, sampled)
        quantiles = [GREEDY] * len(positions)
        for row, each in sampled:
            if each.params.do_sample:
                quantiles[row] = quantile(each.params.seed, len(each.tokens))
        samples = self._kernels.sample(logits, quantiles, keep_at)
        if not any(each.reads_logits for each in positions):
            return lambda: [
                TokenOutput(token, logit - logsumexp, []) for token, logit, logsumexp in samples()
            ]

        # The next step overwrites the logits, so these cannot wait.
        outputs = []
        for row, (token, logit, logsumexp) in enumerate(samples()):
            position, reported = positions[row], logits[row]
            if position.target is not None:
                token, logit = position.target, float(reported[position.target])
            elif row in raw and not math.isnan(logsumexp):
                reported = raw[row][0]
                logit, logsumexp = float(reported[token]), self._kernels.sample(raw[row], [GREEDY])()[0][2]
            top_logprobs = _top_logprobs(reported, logsumexp, position.params.top_logprobs)
            outputs.append(TokenOutput(token, logit - logsumexp, top_logprobs))
        return lambda: outputs

    def _process_logits(self, logits: Tensor, sampled: Sequence[tuple[int, SamplingPosition]]) -> None:
        filters, masks = [], {}
        for row, position in sampled:
            params = position.params
            if params.watermark:
                logits_processors.add_watermark(logits[row], position.tokens[-1], self._watermark)
            if params.repetition_penalty not in (0, 1):
                logits_processors.penalize_repetition(logits[row], position.tokens, params.repetition_penalty)
            if params.frequency_penalty or params.presence_penalty:
                logits_processors.penalize_counts(
                    logits[row], position.tokens, position.prompt_length, params
                )
            if params.logit_bias:
                logits_processors.add_bias(logits[row], params.logit_bias)
            if len(position.tokens) - position.prompt_length < params.min_tokens:
                logits_processors.add_bias(logits[row], dict.fromkeys(params.end_tokens, -math.inf))
            if position.token_bitmask is not None:
                masks[row] = position.token_bitmask
            cuts = min(params.top_k, logits.shape[1]), params.top_p, params.min_p, params.typical_p
            if params.temperature not in (0, 1) or any(cuts):
                filters.append(LogitsFilter(row, params.temperature, *cuts))
        if masks:
            self._kernels.apply_token_bitmask(logits, masks)
        if filters:
            self._kernels.filter_logits(logits, filters)


def _top_logprobs(logits: Tensor, logsumexp: float, count: int) -> list[tuple[int, float]]:
    if not count:
        return []
    values, tokens = logits.topk(min(count, len(logits)))
    pairs = zip(tokens.tolist(), values.tolist(), strict=True)
    return [(token, value - logsumexp) for token, value in pairs if math.isfinite(value - logsumexp)]
