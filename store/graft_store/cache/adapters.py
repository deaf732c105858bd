"""The immutable cache of adapters, named by content. docs/reference/adapter-sources.md defines its format.

Nothing is flushed to disk. Instead a process trusts only what it has written or hashed itself.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from cachetools import LRUCache

from graft_store.cache.adapter_files import Reader, read_chunks

DIGEST = re.compile(r"[0-9a-f]{64}")
ABANDONED_AFTER_SECONDS = 24 * 3600
REMEMBERED_DIGESTS = 65536
CHUNKS_AHEAD = 4


@dataclass(frozen=True)
class CachedAdapter:
    digest: str
    folder: Path


class AdapterCache:
    """Safe to use from many threads, and from many servers."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._adapters, self._known_as, self._origins, self._staging = (
            self.root / "v1" / name for name in ("adapters", "known-as", "origins", "staging")
        )
        # The inode of each folder that is known to match its digest.
        self._verified: LRUCache[str, int] = LRUCache(REMEMBERED_DIGESTS)
        self._verified_lock = threading.Lock()
        self._make_folders()

    def add(self, names: Collection[str], read: Reader, verify: Callable[[], None]) -> CachedAdapter:
        """Copy files in. `verify` may raise to reject the finished copy."""
        with self._workspace() as workspace:
            copy = workspace / "adapter"
            digest = _digest(names, lambda name: _written(read(name), copy / name))
            verify()
            folder = self._adapters / digest
            with self._locked(fcntl.LOCK_SH):
                try:
                    copy.rename(folder)
                except OSError:
                    if not folder.is_dir():
                        raise
                    if not self._is_verified(digest):  # Cheaper than to learn whether it is sound.
                        for name in names:
                            (folder / name).parent.mkdir(exist_ok=True)
                            (copy / name).replace(folder / name)
                os.utime(folder)
                self._mark_verified(digest)
        return CachedAdapter(digest, folder)

    def find(self, digest: str) -> CachedAdapter | None:
        """Counts as a use. Reads the whole adapter if this process has not met it before."""
        if not DIGEST.fullmatch(digest) or not self.touch(digest):
            return None
        folder = self._adapters / digest
        if not self._is_verified(digest):
            names = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
            if _digest(names, lambda name: read_chunks(folder / name)) != digest:
                return None
            self._mark_verified(digest)
        return CachedAdapter(digest, folder)

    def find_copy_of(self, names: Collection[str], read: Reader) -> CachedAdapter | None:
        """Needs no room and no right to write."""
        return self.find(_digest(names, read))

    def find_verified(self, digest: str) -> CachedAdapter | None:
        """As `find`, but never reads a file."""
        found = self._is_verified(digest) and self.touch(digest)
        return CachedAdapter(digest, self._adapters / digest) if found else None

    def record(self, digest: str, name: str) -> None:
        """Note that an adapter has gone by this name."""
        record = self._known_as / digest / _sha256(name)
        # A disk that is full or read-only must not keep what is on it from serving. `DiskTier` reports it.
        with contextlib.suppress(OSError):
            if not record.exists():
                record.parent.mkdir(parents=True, exist_ok=True)
                record.touch()

    def was_known_as(self, digest: str, name: str) -> bool:
        return bool(DIGEST.fullmatch(digest)) and (self._known_as / digest / _sha256(name)).exists()

    def record_origin(self, digest: str, origin: str) -> None:
        """Note the digest of a remote version that cannot change, to spare its next download."""
        self.record(digest, origin)
        with contextlib.suppress(OSError), self._workspace() as workspace:
            (workspace / "origin").write_text(digest)
            (workspace / "origin").replace(self._origins / _sha256(origin))

    def digest_of(self, origin: str) -> str | None:
        try:
            digest = (self._origins / _sha256(origin)).read_text(errors="replace")
        except FileNotFoundError:
            return None
        return digest if DIGEST.fullmatch(digest) else None

    def touch(self, digest: str) -> bool:
        """Mark an adapter as used now, for all servers. False if it is not here."""
        try:
            with self._locked(fcntl.LOCK_SH):
                os.utime(self._adapters / digest)
        except OSError:  # Where nothing can be written, nothing can be evicted either.
            return (self._adapters / digest).is_dir()
        return True

    def check_writable(self) -> None:
        """Raises OSError if it is not."""
        with self._locked(fcntl.LOCK_SH), self._workspace() as workspace:
            (workspace / "probe").write_bytes(b"\0")

    def last_uses(self) -> dict[str, float]:
        uses = {}
        self._make_folders()
        for entry in os.scandir(self._adapters):
            with contextlib.suppress(FileNotFoundError):
                if DIGEST.fullmatch(entry.name):
                    uses[entry.name] = entry.stat().st_mtime
        return uses

    def size(self, digest: str) -> int:
        try:
            return sum(file.stat().st_size for file in (self._adapters / digest).rglob("*") if file.is_file())
        except FileNotFoundError:
            return 0

    def evict(self, digest: str, unused_since: float) -> bool:
        """Remove an adapter unless some server has used it since then. True if it is gone."""
        folder = self._adapters / digest
        with self._workspace() as bin_, contextlib.suppress(FileNotFoundError), self._locked(fcntl.LOCK_EX):
            if folder.stat().st_mtime > unused_since:
                return False
            folder.rename(bin_ / "adapter")
            for record in (self._known_as / digest).rename(bin_ / "known-as").iterdir():
                (self._origins / record.name).unlink(missing_ok=True)
        return True

    def remove_abandoned_work(self) -> None:
        for folder in self._staging.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if time.time() - folder.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)

    def _mark_verified(self, digest: str) -> None:
        inode = (self._adapters / digest).stat().st_ino
        with self._verified_lock:
            self._verified[digest] = inode

    def _is_verified(self, digest: str) -> bool:
        with self._verified_lock:
            inode = self._verified.get(digest)
        try:
            return inode is not None and inode == (self._adapters / digest).stat().st_ino
        except FileNotFoundError:
            return False

    @contextlib.contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        """Keeps a use from slipping in between an eviction's look at the time and its rename."""
        with (self.root / "v1" / "lock").open("a+b", buffering=0) as lock:
            fcntl.flock(lock, mode)
            yield

    @contextlib.contextmanager
    def _workspace(self) -> Iterator[Path]:
        self._make_folders()  # Someone may have cleared the cache under a running server.
        with tempfile.TemporaryDirectory(dir=self._staging) as folder:
            yield Path(folder)

    def _make_folders(self) -> None:
        for folder in (self._adapters, self._known_as, self._origins, self._staging):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Private adapters are kept here.


def _sha256(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def _digest(names: Iterable[str], read: Reader) -> str:
    lines = []
    # A chunk is hashed while the next is read and written.
    with ThreadPoolExecutor(1) as hashing:
        for name in sorted(names):
            contents, hashed = hashlib.sha256(), deque[Future[None]]()
            for chunk in read(name):
                hashed.append(hashing.submit(contents.update, chunk))
                if len(hashed) > CHUNKS_AHEAD:
                    hashed.popleft().result()
            lines.append(f"{name}\0{hashing.submit(contents.hexdigest).result()}\n")
    return _sha256("".join(lines))


def _written(chunks: Iterable[bytes], target: Path) -> Iterator[bytes]:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("xb") as writer:
        for chunk in chunks:
            writer.write(chunk)
            yield chunk
    target.chmod(0o444)
