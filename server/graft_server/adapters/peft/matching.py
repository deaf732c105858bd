"""Matches module names as PEFT does. Patterns come from an adapter's author, so their work is bounded."""

import math
import time
from collections.abc import Mapping

import regex

from graft_common.errors import RefusalError, first_line

TOTAL_SECONDS = 5.0
# Compiling cannot be interrupted, and it unrolls counted repeats.
MAX_UNROLLED_PATTERN = 1_000_000
COUNTED_REPEAT = regex.compile(r"\{(\d{1,9})")
PLAIN_NAME = regex.compile(r"[\w.]+")

Targets = str | frozenset[str]


class Matcher:
    """For one adapter."""

    def __init__(self) -> None:
        self._seconds_left = TOTAL_SECONDS
        # A config may have a pattern for each module, which is more than the library caches.
        self._compiled: dict[str, regex.Pattern[str]] = {}

    def named(self, targets: Targets, name: str) -> bool:
        """A string is a pattern for the whole name. A set holds whole names, or tails after a dot."""
        if isinstance(targets, str):
            return bool(self.match(targets, name))
        if not targets:
            return False
        parts = name.split(".")
        return any(".".join(parts[first:]) in targets for first in range(len(parts)))

    def patterned(self, patterns: Mapping[str, float], name: str, default: float) -> float:
        """The first pattern that matches wins, not the longest."""
        for key, value in patterns.items():
            # Most keys are plain names, which end as the name does or cannot match.
            tail = key.rpartition(".")[2]
            if (name.endswith(tail) or not PLAIN_NAME.fullmatch(key)) and self.match(
                rf"(.*\.)?({key})", name
            ):
                return value
        return default

    def match(self, pattern: str, name: str) -> regex.Match[str] | None:
        start = time.thread_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError("the config's patterns take too long")
            if pattern not in self._compiled:
                self._compiled[pattern] = _compile(pattern)
            return self._compiled[pattern].fullmatch(name, timeout=self._seconds_left, concurrent=True)
        except (regex.error, TimeoutError, RecursionError, OverflowError) as error:
            raise RefusalError(
                f"The pattern {pattern!r:.200} in adapter_config.json fails ({first_line(error)}). "
                "Simplify it."
            ) from error
        finally:
            self._seconds_left -= time.thread_time() - start


def _compile(pattern: str) -> regex.Pattern[str]:
    repeats = math.prod(max(1, int(count)) for count in COUNTED_REPEAT.findall(pattern))
    if len(pattern) * repeats > MAX_UNROLLED_PATTERN:
        raise OverflowError("its repeats would take too long to compile")
    return regex.compile(pattern, cache_pattern=False)
