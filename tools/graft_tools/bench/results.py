"""From the requests' timings to throughput and percentiles."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Timing:
    prompt_tokens: int
    new_tokens: int
    # Time to first token, and to the last: seconds since the request was due.
    ttft: float
    latency: float
    # The longest inter-token latency.
    max_itl: float


@dataclass(frozen=True)
class Failure:
    cause: str


@dataclass(frozen=True)
class Results:
    seconds: float
    outcomes: Sequence[Timing | Failure]

    def summary(self) -> dict[str, Any]:
        """Failed requests count toward nothing but `failures`."""
        done = [each for each in self.outcomes if isinstance(each, Timing)]
        tpot = [(t.latency - t.ttft) / (t.new_tokens - 1) for t in done if t.new_tokens > 1]
        return {
            "requests": len(self.outcomes),
            "seconds": round(self.seconds, 3),
            "requests_per_s": round(len(done) / self.seconds, 3),
            "prompt_tokens_per_s": round(sum(each.prompt_tokens for each in done) / self.seconds, 1),
            "output_tokens_per_s": round(sum(each.new_tokens for each in done) / self.seconds, 1),
            "first_token_ms": _percentiles([each.ttft for each in done]),
            "per_token_ms": _percentiles(tpot),
            "longest_gap_ms": _percentiles([each.max_itl for each in done if each.new_tokens > 1]),
            "failures": dict(Counter(each.cause for each in self.outcomes if isinstance(each, Failure))),
        }


def _percentiles(seconds: list[float]) -> dict[str, float]:
    """By nearest rank, so each is a time that some request really had."""
    ordered = sorted(seconds)
    ranks = {f"p{share}": math.ceil(share * len(ordered) / 100) for share in PERCENTILES}
    return {name: round(1e3 * ordered[rank - 1], 1) for name, rank in ranks.items() if rank}
