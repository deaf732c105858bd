"""gRPC channels and servers between launchers, with mutual TLS and keepalive."""

import asyncio
import re
from typing import Protocol, TypeVar
from urllib.parse import quote

import grpc

from graft_launcher.cluster.addresses import free_port, host_and_port
from graft_launcher.cluster.certificates import NODE_NAME, Identity
from graft_proto.node_pb2 import PingNodeRequest
from graft_proto.node_pb2_grpc import ClusterStub

Message = TypeVar("Message", contravariant=True)
Options = tuple[tuple[str, int], ...]

CONNECT_SECONDS = 10
SILENCE_SECONDS = 8
# What a socket or a call raises when it breaks, or is used after its end.
LINK_FAILURES = (OSError, grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)

_UNTRUSTED = re.compile("CERTIFICATE_VERIFY_FAILED|certificate signature failure")
# Only for the connection of a Join call. If a tunnel timed out first, the log would blame a shard.
KEEPALIVE: Options = (
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 1000 * (SILENCE_SECONDS - 1)),
    ("grpc.http2.ping_timeout_ms", 1000 * (SILENCE_SECONDS - 1)),
    # An idle session carries nothing but pings, which gRPC would otherwise limit.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
)
_CHANNEL_OPTIONS = (
    ("grpc.ssl_target_name_override", NODE_NAME),
    ("grpc.enable_http_proxy", 0),
    # A tunnel's bytes cannot be replayed, so gRPC need not keep them.
    ("grpc.enable_retries", 0),
    # A new channel must not inherit an old one's dead connection or backoff.
    ("grpc.use_local_subchannel_pool", 1),
)
# With SO_REUSEPORT, two servers would share a port without an error.
_SERVER_OPTIONS = (("grpc.so_reuseport", 0),)


class Stream(Protocol[Message]):
    """Either end of a bidirectional call."""

    async def read(self) -> object: ...
    async def write(self, message: Message, /) -> None: ...


class WrongSecretError(Exception):
    pass


def new_server(
    host: str, port: int, identity: Identity, options: Options = ()
) -> tuple[grpc.aio.Server, int]:
    """Returns the server and its port. An empty host means every interface."""
    free_port(host, port)  # Raises an OSError with the reason, which gRPC would only log.
    server = grpc.aio.server(options=_SERVER_OPTIONS + options)
    credentials = grpc.ssl_server_credentials(
        [(identity.key, identity.certificate)], identity.authority, require_client_auth=True
    )
    return server, server.add_secure_port(host_and_port(host or "::", port), credentials)


def new_channel(host: str, port: int, identity: Identity, options: Options = ()) -> grpc.aio.Channel:
    """The host is an IP address."""
    target = f"{'ipv6' if ':' in host else 'ipv4'}:{quote(host_and_port(host, port), safe=':')}"
    credentials = grpc.ssl_channel_credentials(identity.authority, identity.key, identity.certificate)
    return grpc.aio.secure_channel(target, credentials, _CHANNEL_OPTIONS + options)


async def ping(host: str, port: int, identity: Identity) -> None:
    async with new_channel(host, port, identity) as channel:
        try:
            await ClusterStub(channel).Ping(PingNodeRequest(), timeout=CONNECT_SECONDS)
        except grpc.aio.AioRpcError as error:
            # gRPC has one status code for every failure to connect.
            if _UNTRUSTED.search(details := error.details() or ""):
                raise WrongSecretError from None
            raise ConnectionError(details.rpartition(": ")[2]) from None
