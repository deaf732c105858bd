"""What the launcher tells the store's process."""

import os
import sys
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from graft_launcher.flags import Flags


class StoreSettings(BaseModel, frozen=True):
    socket: Path
    adapter_cache: Path
    hub_cache: Path
    recheck_seconds: float
    json_output: bool

    @classmethod
    def from_flags(cls, flags: Flags, socket: Path, hub_cache: Path) -> Self:
        if flags.adapter_cache:
            adapter_cache = flags.adapter_cache
        elif flags.huggingface_hub_cache:  # A container's one volume.
            adapter_cache = hub_cache / "graft-adapters"
        else:
            adapter_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "graft" / "adapters"
        return cls(
            socket=socket,
            adapter_cache=adapter_cache.expanduser(),
            hub_cache=hub_cache,
            recheck_seconds=flags.adapter_recheck_s,
            json_output=flags.json_output,
        )

    def command(self) -> list[str]:
        return [sys.executable, "-P", "-m", "graft_launcher.store", self.model_dump_json()]
