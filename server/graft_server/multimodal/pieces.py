"""Runs a long computation a little at a time, between steps."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

ResultT = TypeVar("ResultT")


class _Cancelled(BaseException):
    """Unwinds the computation past any handler of errors in it."""


class Piecewise(Generic[ResultT]):
    """A coroutine for code that was not written as one.

    The computation has a thread for the sake of its stack alone. That thread runs only while the caller of
    `resume` waits, so the two never use the kernels at once.
    """

    def __init__(self, compute: Callable[[Callable[[], None]], ResultT]) -> None:
        """`compute` is given a function to call wherever it may be paused."""
        self._compute = compute
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._deadline = self._piece_start = self._longest_piece_s = 0.0
        self._is_cancelled = False
        self._result: ResultT | None = None
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="image encoder", daemon=True)
        self._thread.start()

    def resume(self, deadline: float) -> ResultT | None:
        """Runs one piece, and more while they should fit. It gives None until the computation has ended."""
        self._deadline, self._piece_start, self._longest_piece_s = deadline, time.monotonic(), 0
        self._resumed.release()
        self._paused.acquire()
        if self._error:
            raise self._error
        return self._result

    def cancel(self) -> None:
        self._is_cancelled = True
        self._resumed.release()
        self._thread.join()

    def _run(self) -> None:
        try:
            self._wait()
            self._result = self._compute(self._end_piece)
        except _Cancelled:
            pass
        except Exception as error:
            self._error = error
        finally:
            self._paused.release()

    def _end_piece(self) -> None:
        now = time.monotonic()
        self._longest_piece_s, self._piece_start = max(self._longest_piece_s, now - self._piece_start), now
        if now + self._longest_piece_s > self._deadline and not self._is_cancelled:
            self._paused.release()
            self._wait()

    def _wait(self) -> None:
        self._resumed.acquire()
        if self._is_cancelled:
            raise _Cancelled
