"""The addresses of the nodes, for their launchers and for torch.distributed."""

import socket
from urllib.parse import unquote

import psutil


def interface_of(host: str) -> str:
    """Empty for an address that none lists, as with most of the loopback range."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(it.address == host for it in addresses)), "")


def free_port(host: str, port: int = 0) -> int:
    with socket.create_server((host, port), family=_family(host)) as probe:
        return int(probe.getsockname()[1])


def own_host_toward(host: str) -> str:
    """Asks the routing table. Connecting a UDP socket sends nothing."""
    with socket.socket(_family(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return str(probe.getsockname()[0])


def host_of_peer(peer: str) -> str:
    """gRPC names a caller as in ipv4:10.0.0.2:41000 or ipv6:%5B::1%5D:41000."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
