import asyncio
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from graft_launcher.store.adapter_files import AdapterError
from graft_launcher.store.cache import AdapterCache
from graft_launcher.store.local import LocalSource


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "adapter"
    folder.mkdir()
    save(folder, "old")
    return folder


def save(folder, text):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (folder / name).write_text(text)


class WatchedCache(AdapterCache):
    """Counts copies, and calls `between_files` after the config is copied and before the weights are."""

    def __init__(self, root, between_files=lambda copies: None):
        super().__init__(root)
        self.copies = 0
        self.between_files = between_files

    def add(self, files, verify):
        self.copies += 1
        cache = self

        class Files(dict):
            def __getitem__(self, name):
                if name == "adapter_model.safetensors":
                    cache.between_files(cache.copies)
                return files[name]

        return super().add(Files(files), verify)


def test_format_1_is_as_documented(tmp_path, folder):
    def sha256(text):
        return hashlib.sha256(text.encode()).hexdigest()

    digest = sha256(f"adapter_config.json\0{sha256('old')}\nadapter_model.safetensors\0{sha256('old')}\n")
    cache = AdapterCache(tmp_path / "cache")
    adapter = cache.add({file.name: file for file in folder.iterdir()})
    cache.record_origin("hub:org/name@1", adapter)
    assert (adapter.digest, adapter.folder) == (digest, tmp_path / "cache/v1/adapters" / digest)
    assert (tmp_path / "cache/v1/origins" / sha256("hub:org/name@1")).read_text() == digest
    assert AdapterCache(tmp_path / "cache").find_origin("hub:org/name@1") == adapter


def test_servers_that_share_a_cache_publish_one_copy(tmp_path, folder):
    files = {file.name: file for file in folder.iterdir()}
    with ThreadPoolExecutor(8) as threads:
        [adapter] = set(threads.map(lambda _: AdapterCache(tmp_path / "cache").add(files), range(32)))
    assert sorted(file.name for file in adapter.folder.iterdir()) == sorted(files)
    assert not list((tmp_path / "cache/v1/staging").iterdir())


def test_abandoned_work_is_removed_and_another_servers_is_not(tmp_path):
    staging = tmp_path / "v1/staging"
    for name in ("abandoned", "running"):
        (staging / name).mkdir(parents=True)
    os.utime(staging / "abandoned", (0, 0))
    AdapterCache(tmp_path)
    assert list(staging.iterdir()) == [staging / "running"]


def test_an_unchanged_folder_is_copied_once_for_all_callers(tmp_path, folder):
    cache = WatchedCache(tmp_path / "cache")
    source = LocalSource(cache, tmp_path)

    async def fetch_many():
        together = await asyncio.gather(*(source.fetch(str(folder), None) for _ in range(20)))
        return {*together, await source.fetch(str(folder), None)}

    assert len(asyncio.run(fetch_many())) == 1
    assert cache.copies == 1


def test_files_that_change_during_the_copy_are_never_mixed(tmp_path, folder):
    cache = WatchedCache(tmp_path / "cache", lambda copies: copies == 1 and save(folder, "new"))
    adapter = asyncio.run(LocalSource(cache, tmp_path).fetch(str(folder), None))
    assert {file.read_text() for file in adapter.folder.iterdir()} == {"new"}
    assert list(adapter.folder.parent.iterdir()) == [adapter.folder]


def test_files_that_never_rest_are_refused(tmp_path, folder):
    cache = WatchedCache(tmp_path / "cache", lambda copies: save(folder, "x" * copies))
    with pytest.raises(AdapterError, match="keeps changing"):
        asyncio.run(LocalSource(cache, tmp_path).fetch(str(folder), None))
