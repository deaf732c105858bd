"""Child processes, none of which may outlive the launcher."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from graft_common.logs import relay
from graft_launcher.processes import tether

STOP_SECONDS = 5
LOG_FLUSH_SECONDS = 1
# A report may hold an adapter's name and id, and the cause of its failure.
MAX_REPORT_BYTES = 2**24


@contextlib.contextmanager
def _relayed_log(name: str, json_output: bool) -> Iterator[tuple[int, threading.Thread | None]]:
    """The descriptor that a child logs to, and the thread that reads it. A write to it never waits long."""
    reading, writing = os.pipe()
    reader = threading.Thread(target=relay, args=(reading, name, json_output), daemon=True)
    reader.start()
    try:
        yield writing, reader
    finally:
        os.close(writing)


@dataclass(frozen=True)
class Child:
    name: str
    process: asyncio.subprocess.Process
    relay: threading.Thread | None

    def send(self, number: signal.Signals) -> None:
        # Not Process.send_signal, which may reap the child behind the back of asyncio's watcher.
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    async def kill(self) -> None:
        self.send(signal.SIGKILL)
        await self.process.wait()

    async def flush_log(self) -> None:
        """Wait until what it wrote before it ended is in the log."""
        if self.relay:
            await asyncio.to_thread(self.relay.join, LOG_FLUSH_SECONDS)

    async def wait_for_end(self) -> str:
        """Wait for the child to end, and say how it did."""
        status = await self.process.wait()
        await self.flush_log()
        if status >= 0:
            return f"{self.name} exited with status {status}; its own message is above."
        hint = " The system does that when memory runs out." if -status == signal.SIGKILL else ""
        return f"{self.name} was killed by signal {-status} ({signal.strsignal(-status)}).{hint}"


class Children:
    def __init__(self, json_output: bool) -> None:
        self._json_output = json_output
        self._children: list[Child] = []

    async def start(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        *,
        reports: bool = False,
    ) -> Child:
        """Start a child. If it `reports`, its stdout is a pipe for the caller to read."""
        # The one child that reports is the router, which formats its many lines and never waits for them.
        direct = contextlib.nullcontext((sys.stderr.fileno(), None))
        with direct if reports else _relayed_log(name, self._json_output) as (log, reader):
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-S", tether.__file__, *command),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if reports else log,
                stderr=log,
                limit=MAX_REPORT_BYTES,
                env={**os.environ, **(environment or {})},
                # Ctrl-C must reach the launcher alone, which stops the others in order.
                start_new_session=True,
            )
        child = Child(name, process, reader)
        self._children = [*(each for each in self._children if each.process.returncode is None), child]
        return child

    def kill(self) -> None:
        for child in self._children:
            child.send(signal.SIGKILL)

    async def stop(self) -> None:
        for child in self._children:
            child.send(signal.SIGTERM)
        ended = asyncio.gather(*(child.process.wait() for child in self._children))
        await asyncio.wait([ended], timeout=STOP_SECONDS)
        self.kill()
        await ended
        await asyncio.gather(*(child.flush_log() for child in self._children))
