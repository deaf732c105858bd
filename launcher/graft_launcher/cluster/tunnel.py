"""A tunnel makes a Unix socket of another node appear on this one.

The router, the shards and the stores therefore need not know where they are. A tunnel ends with its
session, so that a lost node looks to them like lost shards.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from graft_launcher.cluster.session import Session
from graft_launcher.cluster.transport import LINK_FAILURES, Stream
from graft_launcher.processes.waiting import first_of
from graft_proto.node_pb2 import TunnelChunk
from graft_proto.node_pb2_grpc import TunnelServicer, TunnelStub

# Well below gRPC's limit of 4 MiB for a message.
CHUNK_BYTES = 2**18


@dataclass(frozen=True)
class Peer:
    session: Session
    channel: grpc.aio.Channel


class TunnelService(TunnelServicer):
    """The far end of tunnels. `exits` gives the socket and the session for a target, if it is open."""

    def __init__(self, exits: Callable[[str], tuple[Path, Session] | None]) -> None:
        self._exits = exits

    async def Open(self, requests: object, context: Any) -> None:  # type: ignore[override]
        if found := self._exits(dict(context.invocation_metadata()).get("target", "")):
            socket, session = found
            with contextlib.suppress(*LINK_FAILURES):
                reader, writer = await asyncio.open_unix_connection(socket)
                with contextlib.closing(writer):
                    await _relay(reader, writer, context, session)


async def open_entrance(socket: Path, target: str, current: Callable[[], Peer | None]) -> asyncio.Server:
    """Whoever connects to the socket reaches the other node's target."""

    async def enter(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # asyncio logs a handler that the launcher's exit cancels as an error.
        with contextlib.closing(writer), contextlib.suppress(*LINK_FAILURES, asyncio.CancelledError):
            if (peer := current()) and not peer.session.cause:
                call = TunnelStub(peer.channel).Open(metadata=(("target", target),))
                try:
                    await _relay(reader, writer, call, peer.session)
                finally:
                    call.cancel()

    return await asyncio.start_unix_server(enter, socket)


async def _relay(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, stream: Stream[TunnelChunk], session: Session
) -> None:
    async def send() -> Any:
        while data := await reader.read(CHUNK_BYTES):
            await stream.write(TunnelChunk(data=data))

    async def receive() -> Any:
        while isinstance(chunk := await stream.read(), TunnelChunk):
            writer.write(chunk.data)
            await writer.drain()

    await first_of(session.wait_for_end(), send(), receive())
