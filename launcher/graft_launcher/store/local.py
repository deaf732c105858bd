"""Adapters in folders of this machine."""

import asyncio
import contextlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from graft_launcher.store.adapter_files import (
    CHUNK_BYTES,
    CONFIG,
    TEMPLATE_FOLDER,
    adapter_folders,
    check_size,
    select_adapter_files,
    subfolder_id,
)
from graft_launcher.store.cache import AdapterCache, CachedAdapter
from graft_launcher.store.errors import AdapterError, FilesChangedError, SourceDownError
from graft_launcher.store.settings import SourceSettings
from graft_launcher.store.shared_work import SharedWork

# Files must have rested this long before they are copied. It is longer than the kernel's clock tick, so any
# later write changes their times, and it lets a trainer that has saved one file start on the next.
REST_SECONDS = 0.05
COPY_ATTEMPTS = 10
LOOK_SECONDS = 15
REMEMBERED_FOLDERS = 16384


class FileState(NamedTuple):
    name: str
    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


Signature = tuple[FileState, ...]


class LocalSource:
    """Callers' paths are touched on threads only, in a lane for each parent folder: a mount may hang."""

    def __init__(self, cache: AdapterCache, settings: SourceSettings) -> None:
        self._cache = cache
        self._settings = settings
        self._root = settings.adapter_root.resolve() if settings.adapter_root else None
        self._known: LRUCache[Signature, str] = LRUCache(REMEMBERED_FOLDERS)
        self._looks: SharedWork[tuple[Path, Signature | None]] = SharedWork(threads=256, threads_per_lane=8)
        self._copies: SharedWork[CachedAdapter | None] = SharedWork(threads=128, threads_per_lane=32)

    async def fetch(self, adapter_id: str, token: str | None, digest: str | None) -> CachedAdapter:
        for _ in range(COPY_ATTEMPTS):
            try:
                if adapter := await self._fetch_once(adapter_id, digest):
                    return adapter
                digest = None  # The copy of that version is gone, but it may be the current one.
            except FilesChangedError:
                continue
            except TimeoutError:
                raise SourceDownError(adapter_id, "its file system did not answer in time") from None
            except PermissionError as error:
                if Path(error.filename or "").is_relative_to(self._cache.root):
                    raise
                raise AdapterError(f"Adapter {adapter_id!r} is not readable by the server's user.") from None
        raise FilesChangedError(adapter_id)

    def ids_within(self, adapter_id: str, token: str | None) -> list[str]:
        folder = self._locate(adapter_id)
        if (folder / CONFIG).exists():
            return []
        # One level of links, as in a folder of links to adapters. Following them all could loop.
        configs = {*folder.glob(f"*/{CONFIG}"), *folder.glob(f"*/**/{CONFIG}")}
        names = [str(config.relative_to(folder)) for config in configs]
        return [subfolder_id(adapter_id, inner) for inner in adapter_folders(names)]

    async def _fetch_once(self, adapter_id: str, digest: str | None) -> CachedAdapter | None:
        lane = Path(adapter_id).parent
        async with asyncio.timeout(LOOK_SECONDS):
            folder, signature = await self._looks.run_anew(
                (adapter_id, digest), lambda: self._look(adapter_id, digest), lane
            )
        async with asyncio.timeout(self._settings.timeout_seconds):
            if signature is None:
                assert digest
                return self._cache.find_trusted(digest) or await self._copies.run(
                    digest, lambda: self._cache.find(digest)
                )
            adapter = self._cache.find_trusted(self._known.get(signature, "")) or await self._copies.run(
                signature, lambda: self._copy(adapter_id, folder, signature), lane
            )
        assert adapter
        self._known[signature] = adapter.digest
        self._cache.record(adapter.digest, _name(folder))
        return adapter

    def _look(self, adapter_id: str, digest: str | None) -> tuple[Path, Signature | None]:
        """No signature if `digest` is a version that the folder has had, whatever it holds now."""
        folder = self._locate(adapter_id)
        if digest and self._cache.was_known_as(digest, _name(folder)):
            return folder, None
        return folder, self._signature(adapter_id, folder)

    def _locate(self, adapter_id: str) -> Path:
        # LoRAX reads a relative path from the Hub cache; the working directory is what a newcomer expects.
        for start in filter(None, (self._root, self._settings.hub_cache, Path())):
            # ".." is taken by the letter, or it would tell which folders exist outside the root.
            folder = Path(os.path.abspath(start / adapter_id))  # noqa: PTH100
            if self._is_allowed(folder) and os.path.isdir(folder):  # noqa: PTH112 (it never raises)
                return folder
        where = "" if Path(adapter_id).is_absolute() else " in the Hub cache or the working directory"
        raise AdapterError(
            f"Adapter {adapter_id!r} was not found: the server has no such folder"
            f"{' under its --adapter-root' if self._root else where}. "
            "Give the absolute path of the adapter's folder, or set adapter_source to hub for a Hub id."
        )

    def _is_allowed(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return not real.is_relative_to(self._cache.root) and real.is_relative_to(self._root or real)

    def _signature(self, adapter_id: str, folder: Path) -> Signature:
        def peek(name: str) -> Iterator[bytes]:
            return _read(adapter_id, folder, self._state(adapter_id, folder, name))

        try:
            names = select_adapter_files(adapter_id, self._list_files(folder), peek)
            return tuple(self._state(adapter_id, folder, name) for name in names)
        except FileNotFoundError:
            raise FilesChangedError(adapter_id) from None

    def _state(self, adapter_id: str, folder: Path, name: str) -> FileState:
        file = folder / name
        status = file.lstat()
        if stat.S_ISLNK(status.st_mode):
            if not self._is_allowed(file) or not file.is_file():
                raise AdapterError(
                    f"The {name} of adapter {adapter_id!r} is a link to no file that the server may use: "
                    "put the file itself there."
                )
            status = file.stat()
        return _file_state(name, _status_under(self._root, file, adapter_id) if self._root else status)

    def _list_files(self, folder: Path) -> set[str]:
        """Links count wherever they lead, so that the answer tells nothing about their targets."""

        def files_in(inner: Path) -> set[str]:
            return {entry.name for entry in os.scandir(inner) if entry.is_symlink() or entry.is_file()}

        names = files_in(folder)
        templates = folder / TEMPLATE_FOLDER
        if CONFIG not in names:
            inner = [Path(entry) for entry in os.scandir(folder) if not entry.is_file(follow_symlinks=False)]
            configs = [each / CONFIG for each in inner if self._is_allowed(each / CONFIG)]
            names.update(f"{each.parent.name}/{CONFIG}" for each in filter(os.path.isfile, configs))
        elif templates.is_dir() and self._is_allowed(templates):
            names.update(f"{TEMPLATE_FOLDER}/{name}" for name in files_in(templates))
        return names

    def _copy(self, adapter_id: str, folder: Path, signature: Signature) -> CachedAdapter:
        def verify() -> None:
            if self._look(adapter_id, None) != (folder, signature):
                raise FilesChangedError(adapter_id)

        check_size(adapter_id, sum(file.size for file in signature), self._settings.max_adapter_bytes)
        age = time.time() - max(file.ctime_ns for file in signature) / 1e9
        time.sleep(REST_SECONDS - min(max(age, 0), REST_SECONDS))
        states = {file.name: file for file in signature}
        try:
            return self._cache.add(states, lambda name: _read(adapter_id, folder, states[name]), verify)
        except FileNotFoundError:
            raise FilesChangedError(adapter_id) from None


def _name(folder: Path) -> str:
    return f"local:{folder}"


def _status_under(root: Path, file: Path, adapter_id: str) -> os.stat_result:
    """Walks down from the root and follows no link, so a folder that is swapped for one leads nowhere."""
    with contextlib.ExitStack() as opened:
        try:
            *folders, name = Path(os.path.realpath(file)).relative_to(root).parts
            descriptor = None
            for folder in (str(root), *folders):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
                opened.callback(os.close, descriptor)
            status = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
        except PermissionError:
            raise
        except (OSError, ValueError):
            raise FilesChangedError(adapter_id) from None
    if not stat.S_ISREG(status.st_mode):
        raise FilesChangedError(adapter_id)
    return status


def _file_state(name: str, status: os.stat_result) -> FileState:
    return FileState(
        name, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )


def _read(adapter_id: str, folder: Path, state: FileState) -> Iterator[bytes]:
    """The very file that was looked at, and not one that has been put in its place or has grown."""
    with (folder / state.name).open("rb", buffering=0) as reader:
        if _file_state(state.name, os.fstat(reader.fileno())) != state:
            raise FilesChangedError(adapter_id)
        while chunk := reader.read(CHUNK_BYTES):
            if reader.tell() > state.size:
                raise FilesChangedError(adapter_id)
            yield chunk
