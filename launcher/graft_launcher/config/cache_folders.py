"""Where Graft keeps what it can make again."""

import os
from pathlib import Path

from graft_store.sources.hub_access import hub_cache_folder


def cache_folder(kind: str, given: Path | None, given_hub_cache: Path | None) -> Path:
    if given:
        return given.expanduser()
    if given_hub_cache:  # A container's one volume.
        return hub_cache_folder(given_hub_cache).expanduser() / f"graft-{kind}"
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "graft" / kind
