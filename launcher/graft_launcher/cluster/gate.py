"""TCP connections between launchers. Both ends prove that they know the secret, which never travels."""

import asyncio
import contextlib
import hmac
import logging
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

logger = logging.getLogger(__name__)

# Of a nonce, and of a proof.
WORD_BYTES = 32
HANDSHAKE_SECONDS = 10
# All that a connection raises when it breaks, stays silent, or carries something else.
LINK_FAILURES = (OSError, EOFError, ValueError)


class WrongSecretError(ConnectionError):
    pass


@dataclass(frozen=True)
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @property
    def own_host(self) -> str:
        return str(self.writer.get_extra_info("sockname")[0])

    @property
    def peer_host(self) -> str:
        return str(self.writer.get_extra_info("peername")[0])


Handler = Callable[[Connection], Awaitable[None]]
StreamHandler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


def closing_after(handler: Handler) -> StreamHandler:
    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # asyncio logs a handler that the launcher's exit cancels as an error.
        with contextlib.closing(writer), contextlib.suppress(*LINK_FAILURES, asyncio.CancelledError):
            await handler(Connection(reader, writer))

    return handle


async def open_gate(
    host: str | None, port: int, secret: str, targets: Mapping[str, Handler]
) -> asyncio.Server:
    """Hands each caller who knows the secret to the target that it names."""

    async def admit(connection: Connection) -> None:
        reader, writer = connection.reader, connection.writer
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            writer.write(challenge := secrets.token_bytes(WORD_BYTES))
            nonces = challenge + await reader.readexactly(WORD_BYTES)
            if not hmac.compare_digest(
                await reader.readexactly(WORD_BYTES), _proof(secret, b"caller", nonces)
            ):
                logger.warning(
                    "A caller at %s is refused: it has another --node-secret.", connection.peer_host
                )
                # A real proof would let a stranger test guesses at the secret in private.
                writer.write(bytes(WORD_BYTES))
                return
            writer.write(_proof(secret, b"gate", nonces))
            target = (await reader.readline()).decode().strip()
        if target in targets:
            await targets[target](connection)

    return await asyncio.start_server(closing_after(admit), host, port)


async def dial(host: str, port: int, secret: str, target: str) -> Connection:
    async with asyncio.timeout(HANDSHAKE_SECONDS):
        reader, writer = await asyncio.open_connection(host, port)
        try:
            own = secrets.token_bytes(WORD_BYTES)
            nonces = await reader.readexactly(WORD_BYTES) + own
            writer.write(own + _proof(secret, b"caller", nonces))
            if not hmac.compare_digest(await reader.readexactly(WORD_BYTES), _proof(secret, b"gate", nonces)):
                raise WrongSecretError
        except BaseException:
            writer.close()
            raise
    writer.write(f"{target}\n".encode())
    return Connection(reader, writer)


def _proof(secret: str, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret.encode(errors="surrogateescape"), b"graft node " + role + nonces, "sha256")
