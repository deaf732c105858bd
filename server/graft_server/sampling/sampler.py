"""Applies each position's parameters to its logits, and samples or scores its token."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from hashlib import blake2b

from torch import Tensor

from graft_server.kernels.interface import Kernels, LogitsFilter
from graft_server.sampling.logits_processors import apply_processors
from graft_server.sampling.logprobs import LogprobsReport
from graft_server.sampling.params import Watermark
from graft_server.sampling.position import SamplingPosition, TokenOutput

GREEDY = -1.0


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
        special = {
            row: each
            for row, each in enumerate(positions)
            if not each.params.is_plain or each.target is not None or each.token_bitmask is not None
        }
        reporting = {
            row: each
            for row, each in special.items()
            if each.params.raw_logprobs or each.params.lists_logprobs or each.target is not None
        }
        report = LogprobsReport(logits, reporting) if reporting else None
        quantiles = self._process(logits, {row: each for row, each in special.items() if each.target is None})
        samples = self._kernels.sample(logits, quantiles, keep_at)
        if report:
            report.read(self._kernels, samples)
            return report.outputs
        return lambda: [TokenOutput(token, logit - logsumexp, []) for token, logit, logsumexp in samples()]

    def _process(self, logits: Tensor, positions: Mapping[int, SamplingPosition]) -> list[float]:
        """Returns the quantile of every row."""
        rows, width = logits.shape
        quantiles, with_processors, masks, filters = [GREEDY] * rows, {}, {}, []
        for row, position in positions.items():
            params = position.params
            if params.do_sample:
                quantiles[row] = quantile(params.seed, len(position.tokens))
            if params.has_processors:
                with_processors[row] = position
            if position.token_bitmask is not None:
                masks[row] = position.token_bitmask
            if params.has_filters:
                cuts = min(params.top_k, width), params.top_p, params.min_p, params.typical_p
                filters.append(LogitsFilter(row, params.temperature, *cuts))
        if with_processors:
            apply_processors(logits, with_processors, self._watermark)
        if masks:
            self._kernels.apply_token_bitmask(logits, masks)
        if filters:
            self._kernels.filter_logits(logits, filters)
        return quantiles
