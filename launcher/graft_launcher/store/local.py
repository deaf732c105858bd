"""Adapters in folders of this machine."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from graft_launcher.store.adapter_files import CONFIG, TEMPLATE_FOLDER, AdapterError, select_adapter_files
from graft_launcher.store.cache import AdapterCache, CachedAdapter
from graft_launcher.store.shared_work import SharedWork

# Files must have rested this long before they are copied. It is longer than the kernel's clock tick, so any
# later write changes their times, and it lets a trainer that has saved one file start on the next.
REST_SECONDS = 0.05
COPY_ATTEMPTS = 10
REMEMBERED_FOLDERS = 16384


class FileState(NamedTuple):
    name: str
    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


Signature = tuple[FileState, ...]


class FilesChanged(Exception):
    pass


class LocalSource:
    def __init__(self, cache: AdapterCache, hub_cache: Path) -> None:
        self._cache = cache
        self._hub_cache = hub_cache
        self._known: LRUCache[Signature, CachedAdapter] = LRUCache(REMEMBERED_FOLDERS)
        self._copies: SharedWork[CachedAdapter] = SharedWork(threads=16)

    async def fetch(self, adapter_id: str, token: str | None) -> CachedAdapter:
        for _ in range(COPY_ATTEMPTS):
            try:
                return await self._fetch_once(adapter_id)
            except FilesChanged:
                continue
            except PermissionError as error:
                if self._cache.contains(Path(error.filename)):
                    raise
                raise AdapterError(f"Adapter {adapter_id!r} is not readable by the server's user.") from None
        raise AdapterError(
            f"Adapter {adapter_id!r} keeps changing while it is read: try again once it is saved."
        )

    async def _fetch_once(self, adapter_id: str) -> CachedAdapter:
        # Not on a thread: while the shards keep every core busy, waking one costs milliseconds.
        folder, signature = self._inspect(adapter_id)
        adapter = self._known.get(signature)
        if adapter is None or not adapter.folder.is_dir():
            adapter = await self._copies.run(signature, lambda: self._copy(adapter_id, folder, signature))
            self._known[signature] = adapter
        return adapter

    def _inspect(self, adapter_id: str) -> tuple[Path, Signature]:
        # LoRAX reads a relative path from the Hub cache; the working directory is what a newcomer expects.
        for folder in (self._hub_cache / adapter_id, Path(adapter_id)):
            if os.path.isdir(folder) and not self._cache.contains(folder):  # noqa: PTH112 (it never raises)
                return folder, _signature(adapter_id, folder)
        where = "" if Path(adapter_id).is_absolute() else " in the Hub cache or the working directory"
        raise AdapterError(
            f"Adapter {adapter_id!r} was not found: the server has no such folder{where}. "
            "Give the absolute path of the adapter's folder, or set adapter_source to hub for a Hub id."
        )

    def _copy(self, adapter_id: str, folder: Path, signature: Signature) -> CachedAdapter:
        def verify() -> None:
            if _signature(adapter_id, folder) != signature:
                raise FilesChanged

        age = time.time() - max(file.ctime_ns for file in signature) / 1e9
        time.sleep(REST_SECONDS - min(max(age, 0), REST_SECONDS))
        try:
            return self._cache.add({file.name: folder / file.name for file in signature}, verify)
        except FileNotFoundError:
            raise FilesChanged from None


def _signature(adapter_id: str, folder: Path) -> Signature:
    try:
        states = []
        for name in select_adapter_files(adapter_id, _list_files(folder), folder.joinpath):
            stat = (folder / name).stat()
            states.append(
                FileState(name, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            )
    except FileNotFoundError:
        raise FilesChanged from None
    return tuple(states)


def _list_files(folder: Path) -> set[str]:
    entries = list(os.scandir(folder))
    names = {entry.name for entry in entries if entry.is_file()}
    if CONFIG not in names:
        names.update(f"{config.parent.name}/{CONFIG}" for config in folder.glob(f"*/{CONFIG}"))
    elif any(entry.name == TEMPLATE_FOLDER and entry.is_dir() for entry in entries):
        names.update(
            f"{TEMPLATE_FOLDER}/{file.name}"
            for file in os.scandir(folder / TEMPLATE_FOLDER)
            if file.is_file()
        )
    return names
