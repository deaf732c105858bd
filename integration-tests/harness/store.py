"""Runs the store's real process for a test, without the rest of the server."""

import contextlib
import os
import subprocess
from pathlib import Path

import grpc

from graft_launcher.processes.private_folder import private_folder
from graft_launcher.processes.shards import EAGER_RECONNECT
from graft_proto.store_pb2 import AdapterLocation, DescribeCacheRequest, HeldAdapters
from graft_proto.store_pb2_grpc import StoreStub
from graft_store.settings import StoreSettings

CALL = {"wait_for_ready": True, "timeout": 120}


def adapter_files(weights=b"weights"):
    return {"adapter_config.json": b"{}", "adapter_model.safetensors": weights}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def contents(adapter):
    folder = Path(adapter.folder)
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


class Store:
    def __init__(self, channel, home, process):
        self.home, self.process = home, process
        self._stub = StoreStub(channel)

    def begin(self, source, adapter_id, token=None, digest=None, by_operator=False):
        location = AdapterLocation(
            source=source, id=str(adapter_id), token=token, digest=digest, by_operator=by_operator
        )
        return self._stub.FetchAdapter.future(location, **CALL)

    def fetch(self, *location, **pin):
        return self.begin(*location, **pin).result()

    def refusal(self, *location, **pin):
        call = self.begin(*location, **pin)
        assert call.code() == grpc.StatusCode.INVALID_ARGUMENT
        return call.details()

    def outage(self, *location, **pin):
        """The message of a failure that is not the caller's."""
        call = self.begin(*location, **pin)
        assert call.code() == grpc.StatusCode.UNAVAILABLE
        return call.details()

    def hold(self, *adapters):
        self._stub.HoldAdapters(HeldAdapters(digests=[adapter.digest for adapter in adapters]), **CALL)

    def usage(self):
        return self._stub.DescribeCache(DescribeCacheRequest(), **CALL)


@contextlib.contextmanager
def run_store(home, variables=None, cwd=None, prefix=(), **settings):
    """Unless told otherwise it remembers no access, so that every call reaches the source, and lets
    callers name any folder.
    """
    with private_folder() as folder:
        places = {
            "socket": folder.path / "store",
            "adapter_cache": home / "adapters",
            "hub_cache": home / "hub",
        }
        settings = StoreSettings(**places, **{"recheck_seconds": 0, "adapter_roots": ["/"]} | settings)
        environment = {**os.environ, "AWS_EC2_METADATA_DISABLED": "true", **(variables or {})}
        # Leaving the block closes the store's stdin, and waits for it to exit.
        with (
            subprocess.Popen(
                [*prefix, *settings.command()], stdin=subprocess.PIPE, env=environment, cwd=cwd
            ) as process,
            grpc.insecure_channel(f"unix:{settings.socket}", EAGER_RECONNECT) as channel,
        ):
            yield Store(channel, home, process)
