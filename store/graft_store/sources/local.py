"""Adapters in folders of this machine."""

import asyncio
import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from graft_store.cache.adapter_files import (
    CHUNK_BYTES,
    CONFIG,
    MODULE_FOLDER,
    MODULES,
    TEMPLATE_FOLDER,
    adapter_folders,
    check_size,
    select_adapter_files,
    subfolder_id,
)
from graft_store.cache.adapters import AdapterCache, CachedAdapter
from graft_store.errors import AdapterError, FilesChangedError, SourceDownError
from graft_store.settings import SourceSettings
from graft_store.single_flight import SingleFlight
from graft_store.sources.allowlist import AllowedFolders, PathAllowlist, absolute

# Files must have rested this long before they are copied. It is longer than the kernel's clock tick, so any
# later write changes their times, and it lets a trainer that has saved one file start on the next.
DEBOUNCE_SECONDS = 0.05
COPY_ATTEMPTS = 10
STAT_SECONDS = 15
REMEMBERED_FOLDERS = 16384
# Linux can open a folder that may be passed through but not listed.
PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


class FileState(NamedTuple):
    name: str
    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


Signature = tuple[FileState, ...]


class CachedRepositoryError(AdapterError):
    """The folder is a snapshot in a Hub cache, so the Hub decides who may read it."""

    def __init__(self, hub_id: str) -> None:
        super().__init__(f"The folder is a copy of {hub_id!r}: name that, with adapter_source hub.")
        self.hub_id = hub_id


class ResolvedFolder(NamedTuple):
    folder: Path
    allowlist: PathAllowlist

    def admits(self, path: Path) -> bool:
        return self.allowlist.admits(Path(os.path.realpath(path)))


class LocalSource:
    """Callers' paths are touched on threads only, in a lane for each parent folder: a mount may hang."""

    def __init__(self, cache: AdapterCache, settings: SourceSettings, for_callers: bool = False) -> None:
        self._cache = cache
        self._settings = settings
        self._for_callers = for_callers
        self._allowed = AllowedFolders(settings.adapter_roots, settings.hub_cache, cache.root)
        self._known: LRUCache[Signature, str] = LRUCache(REMEMBERED_FOLDERS)
        self._stats: SingleFlight[tuple[ResolvedFolder, Signature | None]] = SingleFlight(
            threads=256, threads_per_lane=8
        )
        self._copies: SingleFlight[CachedAdapter | None] = SingleFlight(threads=128, threads_per_lane=32)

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
        folder = self._locate(adapter_id).folder
        if (folder / CONFIG).exists():
            return []
        # One level of links, as in a folder of links to adapters. Following them all could loop.
        configs = {*folder.glob(f"*/{CONFIG}"), *folder.glob(f"*/**/{CONFIG}")}
        names = [str(config.relative_to(folder)) for config in configs]
        return [subfolder_id(adapter_id, inner) for inner in adapter_folders(names)]

    async def _fetch_once(self, adapter_id: str, digest: str | None) -> CachedAdapter | None:
        lane = Path(adapter_id).parent
        async with asyncio.timeout(STAT_SECONDS):
            resolved, signature = await self._stats.run_anew(
                (adapter_id, digest), lambda: self._stat(adapter_id, digest), lane
            )
        async with asyncio.timeout(self._settings.timeout_seconds):
            if signature is None:
                assert digest
                return self._cache.find_verified(digest) or await self._copies.run(
                    digest, lambda: self._cache.find(digest)
                )
            adapter = self._cache.find_verified(self._known.get(signature, "")) or await self._copies.run(
                signature, lambda: self._copy(adapter_id, resolved, signature), lane
            )
        assert adapter
        self._known[signature] = adapter.digest
        self._cache.record(adapter.digest, _name(resolved.folder))
        return adapter

    def _stat(self, adapter_id: str, digest: str | None) -> tuple[ResolvedFolder, Signature | None]:
        """No signature if `digest` is a version that the folder has had, whatever it holds now."""
        resolved = self._locate(adapter_id)
        if digest and self._cache.was_known_as(digest, _name(resolved.folder)):
            return resolved, None
        return resolved, _signature(adapter_id, resolved)

    def _locate(self, adapter_id: str) -> ResolvedFolder:
        for folder in dict.fromkeys(absolute(start / adapter_id) for start in self._allowed.starts):
            allowlist, real = (
                self._allowed.allowlist(folder, self._for_callers),
                Path(os.path.realpath(folder)),
            )
            if allowlist.admits(real):
                if os.path.isdir(folder):  # noqa: PTH112 (it never raises)
                    return ResolvedFolder(folder, allowlist)
            elif hub_id := allowlist.hub_id(real):  # Whether or not it exists, which is private too.
                raise CachedRepositoryError(hub_id)
        where = f" {self._allowed.describe()}" if self._for_callers else ""
        raise AdapterError(
            f"Adapter {adapter_id!r} was not found: the server has no such folder{where}. "
            "Give the path of the adapter's folder, or set adapter_source to hub for a Hub id."
        )

    def _copy(self, adapter_id: str, resolved: ResolvedFolder, signature: Signature) -> CachedAdapter:
        def verify() -> None:
            if self._stat(adapter_id, None) != (resolved, signature):
                raise FilesChangedError(adapter_id)

        def read(name: str) -> Iterator[bytes]:
            return _read(adapter_id, resolved, states[name])

        check_size(adapter_id, sum(file.size for file in signature), self._settings.max_adapter_bytes)
        age = time.time() - max(file.ctime_ns for file in signature) / 1e9
        time.sleep(DEBOUNCE_SECONDS - min(max(age, 0), DEBOUNCE_SECONDS))
        states = {file.name: file for file in signature}
        try:
            return self._cache.add(states, read, verify)
        except FileNotFoundError:
            raise FilesChangedError(adapter_id) from None
        except OSError:
            # The cache may be full or read-only, and have this version all the same.
            if present := self._cache.find_copy_of(states, read):
                verify()
                return present
            raise


def _name(folder: Path) -> str:
    return f"local:{folder}"


def _signature(adapter_id: str, resolved: ResolvedFolder) -> Signature:
    def peek(name: str) -> Iterator[bytes]:
        return _read(adapter_id, resolved, _state(adapter_id, resolved, name))

    try:
        names = select_adapter_files(adapter_id, _list_files(resolved), peek)
        return tuple(_state(adapter_id, resolved, name) for name in names)
    except FileNotFoundError:
        raise FilesChangedError(adapter_id) from None


def _state(adapter_id: str, resolved: ResolvedFolder, name: str) -> FileState:
    file = resolved.folder / name
    status = file.lstat()
    if stat.S_ISLNK(status.st_mode):
        if not resolved.admits(file) or not file.is_file():
            raise AdapterError(
                f"The {name} of adapter {adapter_id!r} is a link to no file that the server may use: "
                "put the file itself there, or allow its folder with --adapter-root."
            )
        status = file.stat()
    return _file_state(name, status)


def _list_files(resolved: ResolvedFolder) -> set[str]:
    """Links count wherever they lead, so that the answer tells nothing about their targets."""

    def files_in(inner: Path) -> set[str]:
        return {entry.name for entry in os.scandir(inner) if entry.is_symlink() or entry.is_file()}

    folder = resolved.folder
    names = files_in(folder)
    if CONFIG not in names:
        inner = [Path(entry) for entry in os.scandir(folder) if not entry.is_file(follow_symlinks=False)]
        configs = [each / CONFIG for each in inner if resolved.admits(each / CONFIG)]
        names.update(f"{each.parent.name}/{CONFIG}" for each in filter(os.path.isfile, configs))
        return names
    modules = filter(MODULE_FOLDER.fullmatch, os.listdir(folder)) if MODULES in names else ()  # noqa: PTH208
    for subfolder in (folder / name for name in (TEMPLATE_FOLDER, *modules)):
        if subfolder.is_dir() and resolved.admits(subfolder):
            names.update(f"{subfolder.name}/{name}" for name in files_in(subfolder))
    return names


def _open_within(allowlist: PathAllowlist, file: Path, adapter_id: str) -> int:
    """Walks down the file's real path and follows no link, so a folder swapped for one leads nowhere."""
    real = Path(os.path.realpath(file))
    if not allowlist.admits(real):
        raise FilesChangedError(adapter_id)
    with contextlib.ExitStack() as opened:
        try:
            descriptor = None
            for folder in real.parent.parts:
                descriptor = os.open(folder, PASS_THROUGH, dir_fd=descriptor)
                opened.callback(os.close, descriptor)
            # Without O_NONBLOCK, a pipe that was put in the file's place would hold the thread.
            return os.open(real.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise FilesChangedError(adapter_id) from None
            raise


def _file_state(name: str, status: os.stat_result) -> FileState:
    return FileState(
        name, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )


def _read(adapter_id: str, resolved: ResolvedFolder, state: FileState) -> Iterator[bytes]:
    """The very file that was looked at, and not one that has been put in its place or has grown."""
    with os.fdopen(
        _open_within(resolved.allowlist, resolved.folder / state.name, adapter_id), "rb", 0
    ) as reader:
        if _file_state(state.name, os.fstat(reader.fileno())) != state:
            raise FilesChangedError(adapter_id)
        while chunk := reader.read(CHUNK_BYTES):
            if reader.tell() > state.size:
                raise FilesChangedError(adapter_id)
            yield chunk
