#!/usr/bin/env python
"""The image's health check. It asks the router where it listens, since a flag may override PORT."""

import sys
from contextlib import suppress
from http.client import HTTPConnection

import psutil

LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def router_address() -> tuple[str, int]:
    for process in psutil.process_iter(["name"]):
        if process.info["name"] == "graft-router":
            with suppress(psutil.NoSuchProcess):
                for socket in process.net_connections("tcp"):
                    if socket.status == psutil.CONN_LISTEN:
                        return LOOPBACK.get(socket.laddr.ip, socket.laddr.ip), socket.laddr.port
    sys.exit("The port is not open. It opens after the warm-up, and closes at a stop.")


if __name__ == "__main__":
    connection = HTTPConnection(*router_address())
    connection.request("GET", "/health")
    status = connection.getresponse().status
    sys.exit(None if status == 200 else f"/health answers {status}. The container's log has the cause.")
