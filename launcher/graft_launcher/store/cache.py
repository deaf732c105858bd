"""The immutable cache of adapters, named by content. Servers may share one, and need no lock to do so.

Format 1, which every later release must be able to open. Another format takes another `v` folder.

    v1/adapters/DIGEST/NAME   An adapter's files. The folder appears whole, by a rename, and never changes.
    v1/origins/KEY            The DIGEST, as text, of a remote version that cannot change. KEY is the
                              SHA-256 of its origin, such as "hub:org/name@COMMIT". Only spares a download.
    v1/staging/*              Work in progress, which anyone may remove once it is a day old.

DIGEST is the SHA-256 of one line for each file, in order of name: its name in UTF-8, a zero byte, its own
SHA-256, and a newline. Hashes are written in lower-case hex.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

CHUNK_BYTES = 2**20
ABANDONED_AFTER_SECONDS = 24 * 3600


@dataclass(frozen=True)
class CachedAdapter:
    digest: str
    folder: Path


class AdapterCache:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self._adapters, self._origins, self._staging = (
            self._root / "v1" / name for name in ("adapters", "origins", "staging")
        )
        self._make_folders()
        self._remove_abandoned_work()

    def contains(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._root)

    @contextlib.contextmanager
    def workspace(self) -> Iterator[Path]:
        self._make_folders()  # Someone may have cleared the cache under a running server.
        with tempfile.TemporaryDirectory(dir=self._staging) as folder:
            yield Path(folder)

    def add(self, files: Mapping[str, Path], verify: Callable[[], None] = lambda: None) -> CachedAdapter:
        """Copy files in under the given names. `verify` may raise to reject the finished copy."""
        with self.workspace() as workspace:
            copy = workspace / "adapter"
            manifest = "".join(
                f"{name}\0{_copy_and_hash(files[name], copy / name)}\n" for name in sorted(files)
            )
            verify()
            adapter = self._named(_sha256(manifest))
            try:
                copy.rename(adapter.folder)
            except OSError:
                if not adapter.folder.is_dir():  # Otherwise the same content was there first.
                    raise
        return adapter

    def find_origin(self, origin: str) -> CachedAdapter | None:
        try:
            digest = (self._origins / _sha256(origin)).read_text()
        except FileNotFoundError:
            return None
        adapter = self._named(digest)
        return adapter if digest and adapter.folder.is_dir() else None

    def record_origin(self, origin: str, adapter: CachedAdapter) -> None:
        with self.workspace() as workspace:
            (workspace / "origin").write_text(adapter.digest)
            (workspace / "origin").replace(self._origins / _sha256(origin))

    def _named(self, digest: str) -> CachedAdapter:
        return CachedAdapter(digest, self._adapters / digest)

    def _make_folders(self) -> None:
        for folder in (self._adapters, self._origins, self._staging):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Private adapters are kept here.

    def _remove_abandoned_work(self) -> None:
        for folder in self._staging.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if time.time() - folder.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)


def _sha256(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def _copy_and_hash(source: Path, target: Path) -> str:
    digest = hashlib.sha256()
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, target.open("xb") as writer:
        while chunk := reader.read(CHUNK_BYTES):
            digest.update(chunk)
            writer.write(chunk)
        writer.flush()
        # Without this, a power cut could leave a published name on files that were never written.
        os.fsync(writer.fileno())
    target.chmod(0o444)
    return digest.hexdigest()
