"""The few files of a model that the launcher reads itself. The shards check those that they read."""

import json
from pathlib import Path
from typing import Any

from graft_common.errors import LaunchError

LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def read_json(file: Path) -> Any:
    """From bytes, which lets `json` skip a byte-order mark. Raises ValueError for other text than JSON."""
    content = file.read_bytes()
    if content.startswith(LFS_POINTER):
        raise LaunchError(
            f"{file} is a Git LFS pointer, not the file itself: run `git lfs pull` in the clone that it "
            "came from."
        )
    return json.loads(content)
