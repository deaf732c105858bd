import asyncio
import hashlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from graft_store.cache.adapters import AdapterCache
from graft_store.cache.disk_tier import DiskTier
from graft_store.errors import AdapterError
from graft_store.settings import SourceSettings
from graft_store.single_flight import SingleFlight
from graft_store.sources.local import LocalSource

NAMES = ("adapter_config.json", "adapter_model.safetensors")


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "adapter"
    folder.mkdir()
    save(folder, "old")
    return folder


def save(folder, text):
    for name in NAMES:
        (folder / name).write_text(text)


def add(cache, text):
    return cache.add(NAMES, lambda name: [text.encode()], verify=lambda: None)


def local_source(cache):
    return LocalSource(cache, SourceSettings(hub_cache=cache.root))


class WatchedCache(AdapterCache):
    """Counts copies, and calls `between_files` after the config is copied and before the weights are."""

    def __init__(self, root, between_files=lambda copies: None):
        super().__init__(root)
        self.copies = 0
        self.between_files = between_files

    def add(self, names, read, verify):
        def watched(name):
            if name == "adapter_model.safetensors":
                self.between_files(self.copies)
            return read(name)

        self.copies += 1
        return super().add(names, watched, verify)


def test_format_1_is_as_documented(tmp_path):
    def sha256(text):
        return hashlib.sha256(text.encode()).hexdigest()

    digest = sha256(f"adapter_config.json\0{sha256('old')}\nadapter_model.safetensors\0{sha256('old')}\n")
    cache = AdapterCache(tmp_path / "cache")
    adapter = add(cache, "old")
    cache.record_origin(digest, "hub:org/name@1")
    assert (adapter.digest, adapter.folder) == (digest, tmp_path / "cache/v1/adapters" / digest)
    assert (tmp_path / "cache/v1/origins" / sha256("hub:org/name@1")).read_text() == digest
    assert (tmp_path / "cache/v1/known-as" / digest / sha256("hub:org/name@1")).exists()
    assert AdapterCache(tmp_path / "cache").find(digest) == adapter


def test_servers_that_share_a_cache_publish_one_copy(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        [adapter] = set(threads.map(lambda _: add(AdapterCache(tmp_path / "cache"), "same"), range(32)))
    assert sorted(file.name for file in adapter.folder.iterdir()) == sorted(NAMES)
    assert not list((tmp_path / "cache/v1/staging").iterdir())


def test_abandoned_work_is_removed_and_another_servers_is_not(tmp_path):
    staging = tmp_path / "v1/staging"
    for name in ("abandoned", "running"):
        (staging / name).mkdir(parents=True)
    os.utime(staging / "abandoned", (0, 0))
    AdapterCache(tmp_path).remove_abandoned_work()
    assert list(staging.iterdir()) == [staging / "running"]


def test_an_unchanged_folder_is_copied_once_for_all_callers(tmp_path, folder):
    cache = WatchedCache(tmp_path / "cache")
    source = local_source(cache)

    async def fetch_many():
        together = await asyncio.gather(*(source.fetch(str(folder), None, None) for _ in range(20)))
        return {*together, await source.fetch(str(folder), None, None)}

    assert len(asyncio.run(fetch_many())) == 1
    assert cache.copies == 1


def test_files_that_change_during_the_copy_are_never_mixed(tmp_path, folder):
    cache = WatchedCache(tmp_path / "cache", lambda copies: copies == 1 and save(folder, "new"))
    adapter = asyncio.run(local_source(cache).fetch(str(folder), None, None))
    assert {file.read_text() for file in adapter.folder.iterdir()} == {"new"}
    assert list(adapter.folder.parent.iterdir()) == [adapter.folder]


def test_files_that_never_rest_are_refused(tmp_path, folder):
    cache = WatchedCache(tmp_path / "cache", lambda copies: save(folder, "x" * copies))
    with pytest.raises(AdapterError, match="keeps changing"):
        asyncio.run(local_source(cache).fetch(str(folder), None, None))


def test_the_least_recently_used_go_first_with_their_records_unless_held_or_fresh(tmp_path):
    cache = AdapterCache(tmp_path)
    held, oldest, older, old, fresh = adapters = [add(cache, text) for text in "abcde"]
    disk = DiskTier(cache, max_bytes=6, lease_seconds=3600)
    disk.hold([held.digest])
    for age, adapter in enumerate(adapters[:-1]):
        cache.record_origin(adapter.digest, adapter.digest)
        os.utime(adapter.folder, (age, age))

    def kept():
        disk.scan()
        disk.evict_to_fit()
        return [adapter for adapter in adapters if adapter.folder.exists()]

    assert kept() == [held, old, fresh]
    assert disk.usage() == (3, 6)
    for records in ("origins", "known-as"):
        assert len(list((tmp_path / "v1" / records).iterdir())) == 2
    assert not cache.find(oldest.digest) and not cache.digest_of(older.digest)
    disk.max_bytes = 0
    assert kept() == [held, fresh]


def test_a_use_by_another_server_since_the_survey_prevents_an_eviction(tmp_path):
    adapter = add(AdapterCache(tmp_path), "shared")
    os.utime(adapter.folder, (0, 0))
    disk = DiskTier(AdapterCache(tmp_path), max_bytes=0, lease_seconds=3600)
    disk.scan()
    AdapterCache(tmp_path).find(adapter.digest)
    disk.evict_to_fit()
    assert adapter.folder.exists()


def test_a_hung_mount_stalls_only_its_own_adapters(tmp_path, folder, monkeypatch):
    mount_answers, realpath = threading.Event(), os.path.realpath

    def hanging_realpath(path, **options):
        if "hung-mount" in str(path):
            mount_answers.wait()
        return realpath(path, **options)

    monkeypatch.setattr(os.path, "realpath", hanging_realpath)
    source = local_source(AdapterCache(tmp_path / "cache"))

    async def fetch_beside_hung_ones():
        hung = [
            asyncio.create_task(source.fetch(f"{tmp_path}/hung-mount/{n}", None, None)) for n in range(500)
        ]
        try:
            await asyncio.sleep(0)
            await source.fetch(str(folder), None, None)
            assert not any(task.done() for task in hung)
        finally:
            mount_answers.set()
            await asyncio.gather(*hung, return_exceptions=True)

    asyncio.run(fetch_beside_hung_ones())


def test_a_caller_never_gets_a_look_that_began_before_it_came():
    async def look_twice():
        looks, may_end = SingleFlight(threads=2), threading.Event()
        first = asyncio.create_task(looks.run_anew("folder", lambda: may_end.wait() and "old"))
        second = asyncio.create_task(looks.run_anew("folder", lambda: "new"))
        await asyncio.sleep(0)
        may_end.set()
        return await first, await second

    assert asyncio.run(look_twice()) == ("old", "new")
