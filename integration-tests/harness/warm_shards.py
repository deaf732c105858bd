"""Runs servers' shards in forks of a process that has already imported torch and transformers.

Those imports would take more time than all else in the tests. The process that the launcher starts
stays as a stand-in: it lends the fork its command, environment and streams, and each dies with the other.
"""

import atexit
import functools
import json
import multiprocessing
import os
import shutil
import socketserver
import sys
import tempfile
import threading
from multiprocessing.connection import wait
from pathlib import Path

HOOKS = str(Path(__file__).with_name("shard_hooks"))
IMPORTED = [
    "graft_server.cli",
    "graft_server.service.servicer",
    "transformers.models.llama.configuration_llama",
    "transformers.models.auto.tokenization_auto",
    "pytest",
]


def shard_hooks(cold):
    """What to add to a launcher's environment."""
    paths = os.pathsep.join([HOOKS, *filter(None, [os.environ.get("PYTHONPATH")])])
    return {"PYTHONPATH": paths} | ({} if cold or sys.platform != "linux" else {"WARM_SHARDS": _address()})


@functools.cache
def _address():
    multiprocessing.set_forkserver_preload(IMPORTED)
    folder = tempfile.mkdtemp(dir="/tmp")
    atexit.register(shutil.rmtree, folder)
    server = socketserver.ThreadingUnixStreamServer(f"{folder}/warm", _StandIn)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_address


class _StandIn(socketserver.StreamRequestHandler):
    starting = threading.Lock()

    def handle(self):
        shard = multiprocessing.get_context("forkserver").Process(
            target=_run_shard, args=json.loads(self.rfile.readline()), daemon=True
        )
        with self.starting:
            shard.start()
        if shard.sentinel not in wait([shard.sentinel, self.connection]):
            shard.kill()
            shard.join()
            return
        shard.join()
        self.wfile.write(b"%d\n" % shard.exitcode)


def _run_shard(stand_in, command, environment):
    from graft_server.cli import main
    from harness.shard_hooks import shard_faults

    os.chdir(f"/proc/{stand_in}/cwd")
    for stream, mode in enumerate([os.O_RDONLY, os.O_WRONLY | os.O_APPEND, os.O_WRONLY | os.O_APPEND]):
        os.dup2(os.open(f"/proc/{stand_in}/fd/{stream}", mode), stream)
    sys.stdin = os.fdopen(0)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = command[command.index("graft_server") :]
    shard_faults.install(command)
    main()
