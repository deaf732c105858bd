"""The store's real process, when its source is busy or its cache cannot be written."""

import os
import shutil
import subprocess
import time
from email.utils import formatdate

import pytest

from graft_store.remote.retries import retry_after_seconds
from harness.mock_hub import mock_hub
from harness.store import adapter_files, contents, run_store, write


@pytest.fixture(scope="module")
def hub():
    with mock_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def store(hub, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with run_store(home, hub.environment(home), recheck_seconds=3600) as store:
        yield store


def test_a_hub_is_not_asked_again_before_the_time_that_it_names(store, hub, monkeypatch):
    hub.publish("org/busy", adapter_files(b"busy"))
    monkeypatch.setattr(hub, "failure", (429, {"Retry-After": 2}))
    hub.failures, hub.arrivals = 1, []
    assert contents(store.fetch("hub", "org/busy")) == adapter_files(b"busy")
    assert hub.arrivals[1] - hub.arrivals[0] >= 2


def test_a_long_wait_is_passed_on_and_holds_for_that_token_alone(store, hub, monkeypatch):
    for token in ("greedy", "modest"):
        hub.publish(f"org/{token}", adapter_files(), token=token)
    monkeypatch.setattr(hub, "failure", (429, {"RateLimit": '"api";r=0;t=900'}))
    hub.failures, hub.arrivals = 1, []
    for adapter_id in ("org/greedy", "org/another"):
        assert "status 429" in store.outage("hub", adapter_id, "greedy")
    assert (
        600 < int(dict(store.begin("hub", "org/greedy", "greedy").trailing_metadata())["retry-after"]) <= 900
    )
    assert len(hub.arrivals) == 1
    assert store.fetch("hub", "org/modest", "modest")


def test_a_time_to_wait_may_be_a_date_and_nonsense_is_none():
    assert 500 < retry_after_seconds({"retry-after": formatdate(time.time() + 600, usegmt=True)}) <= 600
    assert [retry_after_seconds({"retry-after": each}) for each in ("", "soon", "-1", "0", "²")] == [None] * 5


def test_a_public_adapter_is_checked_once_for_all_tokens(store, hub):
    tokens = [f"hf_{number}" for number in range(20)]
    for token in tokens:
        hub.publish(f"org/{token}", adapter_files(), token=token)
    repository = hub.publish("org/popular", adapter_files(b"popular"))
    calls = [store.begin("hub", "org/popular", token) for token in [*tokens, None, "placeholder"]]
    assert len({call.result().digest for call in calls}) == 1
    assert repository.listings == 1


def test_an_adapter_that_turns_private_is_closed_even_if_its_owner_asks_first(hub, tmp_path, monkeypatch):
    repository = hub.publish("org/withdrawn", adapter_files())
    with run_store(tmp_path, hub.environment(tmp_path)) as store:
        store.fetch("hub", "org/withdrawn")
        repository.token = "owner"
        store.fetch("hub", "org/withdrawn", "owner")
        monkeypatch.setattr(hub, "is_down", True)
        assert "status 503" in store.outage("hub", "org/withdrawn")


def test_what_a_read_only_cache_holds_serves_even_after_a_restart(hub, tmp_path):
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("Root writes to read-only folders, unless setpriv takes that right away.")
    as_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    folder = write(tmp_path / "kept", adapter_files(b"kept"))
    hub.publish("org/kept", adapter_files(b"remote"))
    places = [("local", folder), ("hub", "org/kept")]
    with run_store(tmp_path, hub.environment(tmp_path), prefix=as_user) as store:
        held = [store.fetch(*place) for place in places]
        subprocess.run(["chmod", "-R", "a-w", tmp_path / "adapters"], check=True)
        assert [store.fetch(*place) for place in places] == held
    with run_store(tmp_path, hub.environment(tmp_path), prefix=as_user) as store:
        store.hold(*held)
        assert [store.fetch(*place) for place in places] == held
        assert store.fetch("local", shutil.copytree(folder, tmp_path / "twin")) == held[0]
        assert "Permission denied" in store.outage("local", write(folder, adapter_files(b"new")))
        hub.publish("org/kept", adapter_files(b"newer"))
        assert store.fetch("hub", "org/kept") == held[1]
        subprocess.run(["chmod", "-R", "u+w", tmp_path / "adapters"], check=True)
        assert contents(store.fetch("local", folder)) == adapter_files(b"new")
