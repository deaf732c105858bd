"""On PYTHONPATH, this runs as a shard's process starts."""

import json
import os
import socket
import sys


def stand_in(address):
    """Has the shard run in a warm process, and ends as that does."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        stream = connection.makefile("rw")
        print(json.dumps([os.getpid(), sys.orig_argv, dict(os.environ)]), file=stream, flush=True)
        status = int(stream.readline() or 1)
    if status < 0:
        os.kill(os.getpid(), -status)
    os._exit(status)


if "graft_server" in sys.orig_argv and "serve" in sys.orig_argv:
    if "WARM_SHARDS" in os.environ:
        stand_in(os.environ["WARM_SHARDS"])
    import shard_faults

    shard_faults.install(sys.orig_argv)
