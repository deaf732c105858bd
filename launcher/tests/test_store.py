"""The store's real process, against folders and a mock Hub."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import grpc
import pytest

from graft_launcher.processes import private_folder
from graft_launcher.shards import EAGER_RECONNECT
from graft_launcher.store.settings import StoreSettings
from graft_proto.store_pb2 import AdapterLocation
from graft_proto.store_pb2_grpc import StoreStub
from harness.mock_hub import mock_hub
from harness.server import GRAFT, wait_until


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
    def __init__(self, channel, home):
        self.home = home
        self._stub = StoreStub(channel)

    def begin(self, source, adapter_id, token=None):
        location = AdapterLocation(source=source, id=str(adapter_id), token=token)
        return self._stub.FetchAdapter.future(location, wait_for_ready=True, timeout=120)

    def fetch(self, *location):
        return self.begin(*location).result()

    def refusal(self, *location):
        call = self.begin(*location)
        assert call.code() == grpc.StatusCode.INVALID_ARGUMENT
        return call.details()


@contextlib.contextmanager
def run_store(hub, home, recheck_seconds, **variables):
    with private_folder() as folder:
        settings = StoreSettings(
            socket=folder / "store",
            adapter_cache=home / "adapters",
            hub_cache=home / "hub",
            recheck_seconds=recheck_seconds,
            json_output=False,
        )
        environment = {**os.environ, **hub.environment(home), **variables}
        # Leaving the block closes the store's stdin, and waits for it to exit.
        with (
            subprocess.Popen(settings.command(), stdin=subprocess.PIPE, env=environment),
            grpc.insecure_channel(f"unix:{settings.socket}", EAGER_RECONNECT) as channel,
        ):
            yield Store(channel, home)


@pytest.fixture(scope="module")
def hub():
    with mock_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def store(hub, tmp_path_factory):
    """Remembers no access, and has a token of its own that callers must not get the use of."""
    with run_store(hub, tmp_path_factory.mktemp("home"), 0, HF_TOKEN="owner") as store:
        yield store


def test_only_an_adapters_files_are_taken_and_the_source_does_not_change_its_digest(store, hub, tmp_path):
    wanted = {**adapter_files(), "tokenizer.json": b"t", "additional_chat_templates/tool_use.jinja": b"j"}
    files = {
        **wanted,
        "adapter_model.bin": b"b",
        "optimizer.pt": b"o",
        "checkpoint-1/adapter_config.json": b"c",
    }
    repository = hub.publish("org/cluttered", files)
    from_folder = store.fetch("local", write(tmp_path, files))
    assert contents(from_folder) == wanted
    assert store.fetch("hub", "org/cluttered") == from_folder
    assert sorted(repository.downloads) == sorted(wanted)


def test_pickled_weights_are_taken_when_there_are_no_others(store, tmp_path):
    files = {"adapter_config.json": b"{}", "adapter_model.bin": b"b"}
    assert contents(store.fetch("local", write(tmp_path, files))) == files


def test_new_weights_are_served_at_once_and_the_old_copy_stays(store, tmp_path):
    old = store.fetch("local", write(tmp_path, adapter_files(b"old")))
    weights = tmp_path / "adapter_model.safetensors"
    before = weights.stat()
    weights.write_bytes(b"new")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert contents(store.fetch("local", tmp_path)) == adapter_files(b"new")
    assert contents(old) == adapter_files(b"old")


def test_a_relative_path_is_found_in_the_hub_cache(store):
    write(store.home / "hub/team/one", adapter_files(b"relative"))
    assert contents(store.fetch("local", "team/one")) == adapter_files(b"relative")


def test_a_cache_that_is_cleared_fills_again(store, tmp_path):
    store.fetch("local", write(tmp_path, adapter_files()))
    shutil.rmtree(store.home / "adapters")
    assert contents(store.fetch("local", tmp_path)) == adapter_files()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"README.md": b""}, "has no adapter_config.json"),
        ({"adapter_config.json": b"{}"}, "neither adapter_model.safetensors nor adapter_model.bin"),
        ({"config.json": b'{"medusa_num_heads": 3}'}, "Medusa"),
        ({"config.json": b"{}"}, "--model-id"),
        (
            {f"checkpoint-{step}/adapter_config.json": b"" for step in (1000, 500)},
            "checkpoint-500, checkpoint-1000",
        ),
    ],
)
def test_what_is_no_adapter_is_explained(store, hub, tmp_path, files, message):
    hub.publish("org/other", files)
    assert message in store.refusal("local", write(tmp_path, files))
    assert message in store.refusal("hub", "org/other")


@pytest.mark.parametrize(
    ("source", "adapter_id", "message"),
    [
        ("hub", "/adapters/one", "set adapter_source to local"),
        ("hub", "org/missing", "'org/missing' was not found on the Hub"),
        ("local", "/no/such/folder", "'/no/such/folder' was not found"),
        ("local", "x" * 1000, "was not found"),
        ("local", "x" * 2000, "1024 bytes"),
        ("local", "a\0b", "printable"),
        ("s3", "bucket/one", "'s3' is not served"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_locations_are_explained(store, source, adapter_id, message):
    assert message in store.refusal(source, adapter_id)


@pytest.mark.parametrize("gated", [False, True])
def test_a_cached_private_adapter_is_refused_to_others_as_if_it_did_not_exist(store, hub, gated):
    hub.repositories.pop("org/private", None)
    as_missing = store.refusal("hub", "org/private")
    hub.publish("org/private", adapter_files(b"private"), token="owner", gated=gated)
    adapter = store.fetch("hub", "org/private", "owner")
    for token in (None, "wrong", "not\na header"):
        assert store.refusal("hub", "org/private", token) == as_missing
    assert "was not found" in store.refusal("local", adapter.folder)
    assert not list(store.home.glob("hub/models--*"))


def test_a_placeholder_key_does_not_hide_a_public_adapter(store, hub):
    hub.publish("org/public", adapter_files(b"public"))
    assert contents(store.fetch("hub", "org/public", "EMPTY")) == adapter_files(b"public")


def test_a_new_commit_is_served_and_an_old_one_is_not_downloaded_again(store, hub):
    for weights, downloads in ((b"first", 2), (b"second", 2), (b"first", 0)):
        repository = hub.publish("org/moving", adapter_files(weights))
        assert contents(store.fetch("hub", "org/moving")) == adapter_files(weights)
        assert len(repository.downloads) == downloads


def test_a_slow_download_is_shared_and_blocks_nobody_else(store, hub, tmp_path):
    slow = hub.publish("org/slow", adapter_files(b"slow"))
    slow.may_download.clear()
    leaver = store.begin("hub", "org/slow")
    wait_until(slow.download_began.is_set, "the download")
    waiters = [store.begin("hub", "org/slow") for _ in range(100)]
    leaver.cancel()
    hub.publish("org/quick", adapter_files(b"quick"))
    assert store.fetch("hub", "org/quick") == store.fetch("local", write(tmp_path, adapter_files(b"quick")))
    assert not any(waiter.done() for waiter in waiters)
    slow.may_download.set()
    assert len({waiter.result().digest for waiter in waiters}) == 1
    assert slow.downloads.count("adapter_model.safetensors") == 1


def test_a_hub_that_is_down_is_not_taken_for_a_missing_adapter(store, hub, monkeypatch):
    monkeypatch.setattr(hub, "is_down", True)
    assert "status 503" in store.refusal("hub", "org/any")


def test_access_is_remembered_for_each_token_apart(hub, tmp_path):
    repository = hub.publish("org/remembered", adapter_files(), token="owner")
    with run_store(hub, tmp_path, 3600) as store:
        assert store.fetch("hub", "org/remembered", "owner") == store.fetch("hub", "org/remembered", "owner")
        assert repository.listings == 1
        assert "was not found" in store.refusal("hub", "org/remembered")


def test_the_servers_token_is_shared_when_the_operator_says_so(hub, tmp_path):
    hub.publish("org/shared", adapter_files(), token="owner")
    with run_store(
        hub, tmp_path, 0, HF_TOKEN="other", HF_API_TOKEN="owner", LORAX_USE_GLOBAL_HF_TOKEN="1"
    ) as store:
        assert contents(store.fetch("hub", "org/shared")) == adapter_files()


def test_an_offline_store_serves_what_was_downloaded_ahead(hub, tmp_path):
    hub.publish("org/base", {"config.json": b"{}", "model.safetensors": b"w"})
    hub.publish("org/ahead", adapter_files())
    command = [GRAFT, "--download-only", "--model-id", "org/base", "--preloaded-adapter-ids", "org/ahead"]
    subprocess.run(command, env={**os.environ, **hub.environment(tmp_path)}, check=True)
    with run_store(hub, tmp_path, 0, HF_HUB_OFFLINE="1") as store:
        assert contents(store.fetch("hub", "org/ahead")) == adapter_files()
        assert "HF_HUB_OFFLINE" in store.refusal("hub", "org/behind")
