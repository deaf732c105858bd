"""The router's process: its start, and the reports that it writes to its stdout."""

import asyncio
import json
import logging
import os
import shutil
import signal
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graft_common.errors import LaunchError
from graft_launcher.processes.children import Child, Children

logger = logging.getLogger(__name__)

# It sends a heartbeat once a second.
HEARTBEAT_TIMEOUT_SECONDS = 30


def find_router() -> str:
    scripts = sysconfig.get_path("scripts")
    program = shutil.which("graft-router", path=os.pathsep.join([scripts, *os.get_exec_path()]))
    if program is None:
        raise LaunchError(
            f"graft-router is neither in {scripts} nor on PATH: install Graft with `make install`."
        )
    return program


class Router:
    def __init__(self, children: Children) -> None:
        # Set once it has opened its port.
        self.address: str | None = None
        self._has_started = False
        self._child: Child
        self._program = find_router()
        self._children = children
        # What each router has asked to be told after a restart, such as the names given by route.
        self._notes: dict[str, Any] = {}
        self._reading: asyncio.Task[None] | None = None

    @property
    def is_running(self) -> bool:
        return self._has_started and self._child.process.returncode is None

    async def start(self, arguments: Sequence[str], environment: Mapping[str, str], port: int) -> None:
        self._arguments, self._environment, self._has_started = arguments, environment, False
        command = [self._program, *arguments, f"--port={port}"]
        if self._reading:  # A start that ran out of time leaves its router, and notes may be under way.
            await self._child.kill()
            await self._reading
        self._child = await self._children.start("The router", command, environment, reports=True)
        self._reports: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self._reading = asyncio.create_task(self._read_reports(self._child))
        assert self._child.process.stdin is not None
        self._child.process.stdin.write(json.dumps(self._notes).encode() + b"\n")
        while (report := await self._reports.get())["event"] != "ready":
            if report["event"] != "progress":
                await self._child.kill()
                raise LaunchError(report["message"])
        self.address, self._has_started = report["address"], True

    async def restart(self) -> None:
        """On the port that it had, even if that was chosen for being free."""
        assert self.address
        await self.start(self._arguments, self._environment, int(self.address.rpartition(":")[2]))

    async def drain(self) -> None:
        self._child.send(signal.SIGTERM)
        await self._child.process.wait()

    async def next_failure(self, epoch: int, on_progress: Callable[[], None]) -> str:
        """Wait until it has lost the shards of this epoch, or has ended, and say why."""
        while True:
            report = await self._reports.get()
            if report["event"] == "progress":
                on_progress()
            elif report["event"] == "failed":
                await self._child.kill()
                return str(report["message"])
            elif report["epoch"] == epoch:
                return str(report["message"])

    async def _read_reports(self, router: Child) -> None:
        """At all times, so that the router never waits for its pipe. Ends with the router."""
        assert router.process.stdout is not None
        # Counted second by second, so that a pause of the whole machine is not taken for a frozen router.
        silent_seconds = 0
        while silent_seconds < HEARTBEAT_TIMEOUT_SECONDS:
            try:
                line = await asyncio.wait_for(router.process.stdout.readline(), timeout=1)
            except TimeoutError:
                silent_seconds += self._has_started
                continue
            if not line.endswith(b"\n"):
                self._reports.put_nowait({"event": "failed", "message": await router.wait_for_end()})
                return
            silent_seconds = 0
            self._take_report(line)
        await router.kill()
        message = f"The router has not answered for {HEARTBEAT_TIMEOUT_SECONDS} s."
        self._reports.put_nowait({"event": "failed", "message": message})

    def _take_report(self, line: bytes) -> None:
        if not line.startswith(b'{"event"'):  # Its log's library writes here when it cannot flush.
            logger.warning("%s", line.decode(errors="replace").strip())
            return
        match json.loads(line):
            case {"event": "note", "key": key, "value": None}:
                self._notes.pop(key, None)
            case {"event": "note", "key": key, "value": value}:
                self._notes[key] = value
            case {"event": "alive"}:
                pass
            case report:
                self._reports.put_nowait(report)
