"""How long to wait before a restart, and when to stop trying."""

import time
from collections.abc import Callable

from graft_common.errors import LaunchError

# Before each restart in a row. Finding the request that crashes the shards takes three.
BACKOFF_SECONDS = (0, 0.5, 1, 2, 4)
# An uptime this long shows that the restart worked, even on an idle server.
STABLE_SECONDS = 60


class CrashLoop:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._causes: list[str] = []
        self._up_since: float | None = None

    def note_started(self) -> None:
        self._up_since = self._clock()

    def note_progress(self) -> None:
        self._causes.clear()

    def backoff_after(self, cause: str) -> float:
        """The seconds to wait before the next start. Raises LaunchError if there is to be none."""
        if self._up_since is not None and self._clock() - self._up_since >= STABLE_SECONDS:
            self.note_progress()
        self._up_since = None
        self._causes.append(cause)
        if len(self._causes) > len(BACKOFF_SECONDS):
            raise LaunchError(
                f"Giving up after {len(BACKOFF_SECONDS)} restarts in a row. "
                f"The first cause: {self._causes[0]}"
            )
        return BACKOFF_SECONDS[len(self._causes) - 1]
