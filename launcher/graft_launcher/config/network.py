"""The addresses in the flags: where the server listens, and where its traces go."""

import contextlib
import errno
import ipaddress
import re
import socket
from urllib.parse import urlsplit

from graft_common.errors import LaunchError
from graft_launcher.config.flags.server import ServerFlags
from graft_launcher.config.flags.telemetry import TelemetryFlags

DEFAULT_OTLP_PORTS = {"http": 4317, "https": 443}


def listen_address(flags: ServerFlags) -> str:
    if is_ip_address(flags.hostname):
        return flags.hostname
    if flags.hostname.lower() == "localhost":  # Whatever a resolver says.
        return "127.0.0.1"
    try:
        found = socket.getaddrinfo(flags.hostname, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise LaunchError(
            f"--hostname {flags.hostname!r} is neither an IP address nor a known name: "
            "use localhost for this machine alone, or 0.0.0.0 for every interface."
        ) from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def collector_url(flags: TelemetryFlags) -> str | None:
    """With its scheme and port, since the Rust and Python exporters have different defaults for them."""
    if not (given := flags.otlp_endpoint):
        return None
    with contextlib.suppress(ValueError):
        url = urlsplit(given if "://" in given else f"http://{given}")
        is_bare = (
            re.fullmatch(r"[\w.:\[\]-]+", url.netloc, re.ASCII) and url.path in ("", "/") and not url.query
        )
        if url.scheme in ("http", "https") and url.hostname and is_bare:
            host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
            return f"{url.scheme}://{host}:{url.port or DEFAULT_OTLP_PORTS[url.scheme]}"
    # Without the value, which may hold a password.
    raise LaunchError(
        "--otlp-endpoint must be HOST:PORT, http://HOST:PORT or https://HOST:PORT, with no path: it takes "
        "OTLP over gRPC, usually on port 4317. Credentials go in OTEL_EXPORTER_OTLP_HEADERS."
    )


def check_port(address: str, port: int) -> None:
    """The router binds only after warm-up, which is too late to learn that the port is taken."""
    try:
        socket.create_server(
            (address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        ).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LaunchError(
                f"Port {port} is already in use on {address}: stop what is using it, "
                "or choose another with --port."
            ) from None
        raise LaunchError(
            f"Cannot listen on {address} port {port}: {error.strerror}. Choose another --hostname or --port."
        ) from None


def is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
