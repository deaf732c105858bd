"""The Join call between node 0 and another node, which lasts for one epoch of the shards."""

import asyncio
import contextlib

from graft_launcher.cluster.transport import LINK_FAILURES, SILENCE_SECONDS, Stream
from graft_launcher.processes.waiting import first_of
from graft_proto.node_pb2 import NodeMessage


class SessionEndedError(Exception):
    pass


class Session:
    def __init__(self, stream: Stream[NodeMessage]) -> None:
        # Why it ended, once it has.
        self.cause: str | None = None
        self._stream = stream
        self._received, self._unsent = asyncio.Queue[NodeMessage](), asyncio.Queue[NodeMessage]()
        self._ended = asyncio.Event()

    async def run(self) -> None:
        """Carries the messages until the other node ends the session or the call."""
        try:
            with contextlib.suppress(*LINK_FAILURES):
                await first_of(self._read(), self._write())
        finally:
            self.end(f"The link has closed, or been silent for {SILENCE_SECONDS} s.")

    def send(self, message: NodeMessage) -> None:
        self._unsent.put_nowait(message)

    async def receive(self) -> NodeMessage:
        async def failure() -> NodeMessage:
            raise SessionEndedError(await self.wait_for_end())

        return await first_of(self._received.get(), failure())

    def end(self, cause: str) -> None:
        """The other node is told the cause, if it can still be reached."""
        if self.cause is None:
            self.cause = cause
            self.send(NodeMessage(ended=cause.encode(errors="replace").decode()))
            self._ended.set()

    async def wait_for_end(self) -> str:
        await self._ended.wait()
        assert self.cause
        return self.cause

    async def _read(self) -> None:
        while isinstance(message := await self._stream.read(), NodeMessage):
            if message.ended:
                return self.end(message.ended)
            self._received.put_nowait(message)

    async def _write(self) -> None:
        while True:
            await self._stream.write(await self._unsent.get())
