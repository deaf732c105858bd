"""The link between node 0 and another node, for one epoch of the shards: messages, heartbeats and tunnels.

A tunnel makes a Unix socket of the other node appear on this one, so that the router, the shards and the
stores need not know where they are. It ends with its session, since a cut link ends nothing by itself.
"""

import asyncio
import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graft_launcher.cluster.gate import LINK_FAILURES, Connection, Handler, closing_after, dial
from graft_launcher.processes.waiting import first_of

HEARTBEAT_SECONDS = 1
HEARTBEAT_TIMEOUT_SECONDS = 8
RELAY_BYTES = 2**18


class SessionEndedError(ConnectionError):
    pass


class Session:
    def __init__(self, connection: Connection, secret: str, peer_port: int = 0) -> None:
        self.own_host, self.peer_host = connection.own_host, connection.peer_host
        # Where the other node's gate is.
        self.peer_port = peer_port
        # Why it ended, once it has.
        self.cause: str | None = None
        self._connection = connection
        self._secret = secret
        self._messages = asyncio.Queue[dict[str, Any]]()
        self._ended = asyncio.Event()
        self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._send_heartbeats())]

    def send(self, **message: object) -> None:
        if not self.cause:
            self._connection.writer.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> dict[str, Any]:
        async def failure() -> dict[str, Any]:
            raise SessionEndedError(await self.wait_for_end())

        return await first_of(self._messages.get(), failure())

    def end(self, cause: str) -> None:
        """The other node is told the cause, if it can still be reached."""
        self.send(ended=cause)
        self._close(cause)

    async def wait_for_end(self) -> str:
        await self._ended.wait()
        assert self.cause
        return self.cause

    async def tunnel(self, near: Connection, target: str) -> None:
        async def carry() -> None:
            await self.relay(near, await dial(self.peer_host, self.peer_port, self._secret, target))

        await first_of(self._ended.wait(), carry())

    async def relay(self, near: Connection, far: Connection) -> None:
        with contextlib.closing(far.writer):
            await first_of(self._ended.wait(), _copy(near, far), _copy(far, near))

    def _close(self, cause: str) -> None:
        self.cause = self.cause or cause
        self._ended.set()
        self._connection.writer.close()
        for task in self._tasks:
            task.cancel()

    async def _listen(self) -> None:
        try:
            while line := await asyncio.wait_for(
                self._connection.reader.readline(), HEARTBEAT_TIMEOUT_SECONDS
            ):
                message = json.loads(line)
                if "ended" in message:
                    return self._close(message["ended"])
                if message:
                    self._messages.put_nowait(message)
        except TimeoutError:
            return self._close(f"The link has been silent for {HEARTBEAT_TIMEOUT_SECONDS} s.")
        except LINK_FAILURES:
            pass
        self._close("The link has closed.")

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self.send()


CurrentSession = Callable[[], Session | None]


async def open_entrance(socket: Path, target: str, session: CurrentSession) -> asyncio.Server:
    """Whoever connects to the socket reaches the other node's target."""

    async def enter(near: Connection) -> None:
        if current := session():
            await current.tunnel(near, target)

    return await asyncio.start_unix_server(closing_after(enter), socket)


def exit_to(socket: Path, session: CurrentSession) -> Handler:
    """A gate's target that leads to this socket."""

    async def leave(far: Connection) -> None:
        if current := session():
            await current.relay(far, Connection(*await asyncio.open_unix_connection(socket)))

    return leave


async def _copy(source: Connection, sink: Connection) -> object:
    while data := await source.reader.read(RELAY_BYTES):
        sink.writer.write(data)
        await sink.writer.drain()
    return None
