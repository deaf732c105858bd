"""The temporary folder in which the processes meet. It does not outlive the launcher."""

import contextlib
import os
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from graft_common.errors import LaunchError

# A socket's whole path must fit in 104 bytes on macOS and 108 on Linux.
MAX_TEMP_ROOT_BYTES = 64


class PrivateFolder:
    """Can be put back, since cleaners of /tmp remove files from under servers that run for long."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # A file's contents, or a link's target.
        self._kept: dict[Path, bytes | Path] = {}

    def keep(self, subfolder: Path) -> None:
        """Remembers the files and links that it holds now."""
        entries = [entry for entry in subfolder.rglob("*") if entry.is_symlink() or entry.is_file()]
        found = {it: it.readlink() if it.is_symlink() else it.read_bytes() for it in entries}
        self._kept = self._kept | found  # A new one, since another thread may be restoring.

    def restore(self) -> None:
        try:
            self.path.mkdir(mode=0o700, exist_ok=True)
            status = self.path.lstat()
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
                raise LaunchError(f"{self.path} was removed, and another user has taken its name.")
            for file, kept in self._kept.items():
                if not os.path.lexists(file):
                    _put_back(file, kept)
        except OSError as error:
            raise LaunchError(f"{self.path} cannot be restored: {error.strerror}.") from None


@contextlib.contextmanager
def private_folder() -> Iterator[PrivateFolder]:
    root = tempfile.gettempdir()
    # gRPC reads a socket's path as a URI, in which these characters mean something else.
    usable = len(os.fsencode(root)) <= MAX_TEMP_ROOT_BYTES and not set(root) & set("%?# ")
    folder = tempfile.mkdtemp(prefix="graft-", dir=root if usable else "/tmp")
    # The pipe closes however the launcher ends, SIGKILL included.
    remover = ["/bin/sh", "-c", 'trap "" HUP INT TERM; read -r _; rm -rf -- "$0"', folder]
    with subprocess.Popen(remover, stdin=subprocess.PIPE, start_new_session=True):
        yield PrivateFolder(Path(folder))


def _put_back(file: Path, kept: bytes | Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(kept, Path):
        file.symlink_to(kept)
    else:  # By a rename, so that a full disk leaves no half of it.
        partial = file.with_name(f"{file.name}.partial")
        partial.write_bytes(kept)
        partial.replace(file)
