"""Finds a running server's processes."""

import contextlib

import psutil

from harness.server import is_running


def find(server, word):
    """Those whose command line has this word: graft_server, graft_launcher.store or graft-router."""
    found = []
    for child in filter(is_running, server.children()):
        with contextlib.suppress(psutil.Error):
            found += [child] * any(each.endswith(word) for each in child.cmdline())
    return found


def is_ready(server):
    with contextlib.suppress(OSError):
        return server.get("/ready").status_code == 200
