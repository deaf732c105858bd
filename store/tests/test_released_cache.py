"""`released_cache/` was written by the store of release 0.1.0 (commit 110effc). Never write it again.

Its keys are hashes of a Hub's address and of a folder's path, so both have names that any machine can give.
"""

import shutil
import sys
from pathlib import Path

import pytest

from graft_store.cache.adapters import AdapterCache
from harness.mock_hub import mock_hub
from harness.store import adapter_files, contents, run_store, write

RELEASED = Path(__file__).with_name("released_cache")

LOCAL_ID = "/proc/self/cwd/adapter"
LOCAL_DIGEST = "621147d9295cd1cf41a0e5e119b1caa70e66e0b3e04148adeccb40cc960b73fa"
LOCAL_FILES = adapter_files(b"local weights")

HUB_ID = "org/adapter"
HUB_DIGEST = "e0c88730ed6488e76cb873f58078f10317635dac4c84d6e429a13dfa25f000ce"
HUB_FILES = adapter_files(b"hub weights") | {
    "tokenizer_config.json": b"{}",
    "additional_chat_templates/tools.jinja": b"{{ tools }}",
}


@pytest.fixture
def hub():
    with mock_hub() as hub:
        yield hub


@pytest.fixture
def store(hub, tmp_path):
    shutil.copytree(RELEASED, tmp_path / "adapters")
    variables = hub.environment(tmp_path)
    # As a proxy, the mock answers for one address whatever its port.
    variables |= {"http_proxy": variables["HF_ENDPOINT"], "no_proxy": "", "HF_ENDPOINT": "http://hub.test"}
    with run_store(tmp_path, variables, cwd=tmp_path) as store:
        yield store


def test_every_adapter_is_found_and_matches_its_digest(tmp_path):
    cache = AdapterCache(shutil.copytree(RELEASED, tmp_path / "adapters"))
    found = {digest: contents(cache.find(digest)) for digest in cache.last_uses()}
    assert found == {LOCAL_DIGEST: LOCAL_FILES, HUB_DIGEST: HUB_FILES}


def test_a_hub_adapter_is_served_without_a_download(hub, store):
    repository = hub.publish(HUB_ID, HUB_FILES)
    adapter = store.fetch("hub", HUB_ID)
    assert (adapter.digest, contents(adapter), repository.downloads) == (HUB_DIGEST, HUB_FILES, [])


def test_a_copy_that_was_made_without_its_heads_is_not_taken_for_the_whole(hub, store, monkeypatch):
    repository = hub.publish(HUB_ID, dict(HUB_FILES))
    monkeypatch.setattr(type(repository), "commit", repository.commit)
    # The same commit, with files that the release did not copy.
    repository.files.update({"config.json": b"c", "medusa_lm_head.safetensors": b"m"})
    assert contents(store.fetch("hub", HUB_ID)) == repository.files


def test_a_hub_adapters_earlier_version_can_still_be_pinned(hub, store):
    hub.publish(HUB_ID, adapter_files(b"newer weights"))
    assert contents(store.fetch("hub", HUB_ID, digest=HUB_DIGEST)) == HUB_FILES


def test_a_folders_unchanged_files_get_no_second_copy(store, tmp_path):
    adapter = store.fetch("local", write(tmp_path / "adapter", LOCAL_FILES))
    assert adapter.digest == LOCAL_DIGEST
    assert {each.name for each in Path(adapter.folder).parent.iterdir()} == {LOCAL_DIGEST, HUB_DIGEST}


@pytest.mark.skipif(sys.platform != "linux", reason="the folder's name needs /proc")
def test_a_folders_earlier_version_can_still_be_pinned(store, tmp_path):
    write(tmp_path / "adapter", adapter_files(b"newer weights"))
    assert contents(store.fetch("local", LOCAL_ID, digest=LOCAL_DIGEST)) == LOCAL_FILES
