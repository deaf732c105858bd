"""Runs the real `graft` command for a test, and leaves no process behind."""

import contextlib
import os
import re
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil
import requests

from harness.warm_shards import shard_hooks

GRAFT = str(Path(sysconfig.get_path("scripts")) / "graft")
# Deadlines only turn a hang into a failure, so they allow for a slow machine and a first download.
START_SECONDS = 600
REQUEST_SECONDS = 300


def wait_until(condition, what, seconds=60):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(0.02)
    return value


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    def __init__(self, process, log_file):
        self.process = process
        self.url = None
        self._log_file = log_file

    def log(self):
        return self._log_file.read_text(errors="replace")

    def children(self):
        try:
            return psutil.Process(self.process.pid).children(recursive=True)
        except psutil.NoSuchProcess:
            return []

    def wait_until_ready(self):
        def address():
            exited = self.process.poll() is not None
            ready = re.search(r"Graft is ready at (http://[\d.]+:\d+)", self.log())
            assert ready or not exited, f"The server did not start:\n{self.log()}"
            return ready and ready[1]

        self.url = wait_until(address, "the server to start", START_SECONDS)

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=REQUEST_SECONDS, **options)

    def post(self, path, body, **options):
        return requests.post(self.url + path, json=body, timeout=REQUEST_SECONDS, **options)

    def generate(self, prompt, **parameters):
        response = self.post("/generate", {"inputs": prompt, "parameters": parameters})
        assert response.status_code == 200, f"{response.status_code}: {response.text}"
        return response.json()


@contextlib.contextmanager
def launch(
    model, *flags, env=None, prefix=(), program=GRAFT, cold=False, cwd=None, stderr=None, as_vllm=False
):
    """Start `graft` without waiting for it. Later flags override the harness's own.

    Callers may name any folder, unless `--adapter-root` is given or `env` has an empty ADAPTER_ROOT.
    A test that signals or measures the shards' processes needs them `cold`: see warm_shards.py.
    There are no spare shards unless it asks for them, since they look like shards.
    """
    env = shard_hooks(cold) | (env or {})
    with tempfile.TemporaryDirectory() as folder:
        log_file = Path(folder) / "log"
        command = [
            *prefix,
            program,
            "serve" if as_vllm else "--model-id",
            model,
            "--hostname",
            "127.0.0.1",
            "--port",
            "0",
            "--device",
            "cpu",
        ]
        command += [
            "--adapter-cache",
            Path(folder) / "adapters",
            "--weight-cache",
            Path(folder) / "weights",
            *flags,
        ]
        defaults = {"AWS_EC2_METADATA_DISABLED": "true", "ADAPTER_ROOT": "/", "SPARE_SHARDS": "false"}
        environment = {**os.environ, **defaults, **env}
        with log_file.open("ab") as log:
            process = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log if stderr is None else stderr,
                cwd=cwd,
                env={name: str(value) for name, value in environment.items()},
            )
        server = Server(process, log_file)
        try:
            yield server
        except BaseException:
            print(server.log()[-8000:])
            raise
        finally:
            _stop(server)


@contextlib.contextmanager
def serve(model, *flags, **options):
    with launch(model, *flags, **options) as server:
        server.wait_until_ready()
        yield server


def refusal(model, *flags, env=None):
    """The log of a start that must fail."""
    with launch(model, *flags, env=env) as server:
        assert server.process.wait(START_SECONDS) != 0
        return server.log()


def _stop(server):
    if server.process.poll() is not None:
        return
    children = server.children()
    server.process.terminate()
    try:
        server.process.wait(15)
    except subprocess.TimeoutExpired:
        server.process.kill()
        server.process.wait()
    wait_until(lambda: not any(map(is_running, children)), "the server's processes to end")
