"""Addresses for torch.distributed's rendezvous and collectives, on the network of the launchers' link."""

import socket

import psutil


def interface_of(host: str) -> str:
    """Empty for an address that none lists, as with most of the loopback range."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(it.address == host for it in addresses)), "")


def free_port(host: str) -> int:
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return int(probe.getsockname()[1])


def tcp_url(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
