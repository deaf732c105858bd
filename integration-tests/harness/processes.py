"""Finds a running server's processes."""

import contextlib
import shutil
from pathlib import Path

import psutil

from harness.server import is_running


def find(server, word):
    """Those whose command line has this word: graft_server, graft_store or graft-router."""
    found = []
    for child in filter(is_running, server.children()):
        with contextlib.suppress(psutil.Error):
            found += [child] * any(each.endswith(word) for each in child.cmdline())
    return found


def is_ready(server):
    with contextlib.suppress(OSError):
        return server.get("/ready").status_code == 200


def remove_private_folder(server):
    """Returns where it was."""
    [path] = [each for each in find(server, "graft_server")[0].cmdline() if each.startswith("--uds-path=")]
    folder = Path(path.removeprefix("--uds-path=")).parent
    shutil.rmtree(folder.rename(f"{folder}-removed"))  # At one stroke, since the launcher puts it back.
    return folder
