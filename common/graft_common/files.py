"""Reads the files of a model or an adapter, as people's editors and clones leave them.

A file that cannot be read raises `failure`: the launcher and the store pass LaunchError.
"""

import json
from pathlib import Path
from typing import Any

from graft_common.errors import RefusalError, first_line

LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def refuse_lfs_pointer(file: Path, failure: type[Exception] = RefusalError) -> None:
    """A file that cannot be opened is left to its reader."""
    try:
        with file.open("rb") as opened:
            start = opened.read(len(LFS_POINTER))
    except OSError:
        return
    if start == LFS_POINTER:
        raise failure(
            f"{file.name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in the clone that it "
            "came from, or fetch it with `hf download`."
        )


def read_text(file: Path) -> str:
    refuse_lfs_pointer(file)
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise RefusalError(
            f"{file.name} cannot be read as UTF-8 text ({first_line(error)}). Save or fetch it again."
        ) from error


def read_json(file: Path, failure: type[Exception] = RefusalError) -> Any:
    """From bytes, so that `json` finds the encoding and skips a byte-order mark."""
    refuse_lfs_pointer(file, failure)
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise failure(
            f"{file.name} is not valid JSON ({first_line(error)}). Save or fetch it again."
        ) from error


def read_object(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    content = read_json(file) if file.exists() else {}
    if not isinstance(content, dict):
        raise RefusalError(f"{file.name} is no JSON object. Save it again.")
    return content
