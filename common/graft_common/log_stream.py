"""A log that cannot hold up or end the launcher, whatever has become of its disk or its reader."""

import contextlib
import io
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator
from typing import TextIO, cast

logger = logging.getLogger(__name__)

MAX_WAITING_WRITES = 4096
DRAIN_SECONDS = 2


class LossyStream(io.TextIOBase):
    """Writes on a thread of its own, and drops what cannot be written."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._waiting: queue.Queue[str | threading.Event] = queue.Queue(MAX_WAITING_WRITES)
        self._has_dropped = False
        threading.Thread(target=self._write_waiting, daemon=True).start()

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, text: str) -> int:
        try:
            self._waiting.put_nowait(text)
        except queue.Full:
            self._has_dropped = True
        return len(text)

    def drain(self) -> None:
        """Waits a moment for all that has been written so far."""
        with contextlib.suppress(queue.Full):
            self._waiting.put_nowait(reached := threading.Event())
            reached.wait(DRAIN_SECONDS)

    def _write_waiting(self) -> None:
        while True:
            entry = self._waiting.get()
            if isinstance(entry, threading.Event):
                entry.set()
            elif not self._write_whole(entry.encode(errors="backslashreplace")):
                self._has_dropped = True
            elif entry and self._has_dropped and self._waiting.empty():
                self._has_dropped = False
                logger.warning("Some lines before this one were lost, since the log could not be written.")

    def _write_whole(self, data: bytes) -> bool:
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError:
            return False
        return True


@contextlib.contextmanager
def lossy_output() -> Iterator[None]:
    """Makes standard output and standard error lossy streams."""
    # Python has None for a stream that was closed before the start.
    output, log = (LossyStream(each.fileno() if each else -1) for each in (sys.stdout, sys.stderr))
    try:
        with contextlib.redirect_stdout(cast(TextIO, output)), contextlib.redirect_stderr(cast(TextIO, log)):
            yield
    finally:
        log.drain()
        output.drain()
