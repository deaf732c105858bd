"""Trying a source again after a passing fault, no sooner than it has asked."""

import contextlib
import logging
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import TypeVar

import tenacity
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from graft_store.errors import SourceDownError

Result = TypeVar("Result")
logger = logging.getLogger(__name__)

# A source that asks for more is taken to mean this.
MAX_RETRY_AFTER_SECONDS = 3600


@dataclass(frozen=True)
class Retries:
    attempts: int
    # Where the source names no time. It doubles with each attempt.
    first_backoff_seconds: float
    # No attempt starts later than this after the first.
    seconds: float
    log_level: int

    def run(self, attempt: Callable[[], Result]) -> Result:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(SourceDownError),
            stop=tenacity.stop_after_attempt(self.attempts) | tenacity.stop_before_delay(self.seconds),
            wait=self._backoff,
            before_sleep=self._log,
            reraise=True,
        )(attempt)

    def _backoff(self, state: tenacity.RetryCallState) -> float:
        backoff = self.first_backoff_seconds * 2.0 ** (state.attempt_number - 1) * random.uniform(1, 1.5)
        return _failure(state).retry_after or backoff

    def _log(self, state: tenacity.RetryCallState) -> None:
        seconds, cause = state.upcoming_sleep, _failure(state).cause
        logger.log(self.log_level, "Trying again in %.0f s, because %s.", seconds, cause)


# A caller is waiting for an adapter. For a base model, giving up would end the start.
FOR_ADAPTERS = Retries(attempts=3, first_backoff_seconds=0.4, seconds=20, log_level=logging.DEBUG)
FOR_MODELS = Retries(attempts=5, first_backoff_seconds=1, seconds=float("inf"), log_level=logging.WARNING)


def retry_after_seconds(headers: Mapping[str, str]) -> float | None:
    """From Retry-After, in seconds or as a date, or from the Hub's RateLimit. Names are in lower case."""
    header, seconds = headers.get("retry-after", "").strip(), 0.0
    if limit := parse_ratelimit_headers(headers):
        seconds = 0 if limit.remaining else limit.reset_in_seconds
    with contextlib.suppress(ValueError, OverflowError):
        seconds = int(header) if header.isdigit() else parsedate_to_datetime(header).timestamp() - time.time()
    return min(seconds, MAX_RETRY_AFTER_SECONDS) if seconds > 0 else None


def _failure(state: tenacity.RetryCallState) -> SourceDownError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, SourceDownError)
    return error
