"""What the launcher tells the store's process."""

import os
import sys
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from graft_launcher.checks import collector_url
from graft_launcher.flags import Flags, startup_adapters


class SourceSettings(BaseModel, frozen=True):
    hub_cache: Path
    # What callers may name. Without roots, the working folder and the Hub cache stand for them.
    adapter_roots: tuple[Path, ...] = ()
    adapter_buckets: tuple[str, ...] = ()
    # Without buckets, callers may name those of these S3 ids, which the operator has loaded.
    startup_s3_ids: tuple[str, ...] = ()
    max_adapter_bytes: int = Flags.adapter_max_size
    recheck_seconds: float = Flags.adapter_recheck_s
    grace_seconds: float = Flags.adapter_grace_s
    timeout_seconds: float = Flags.adapter_timeout_s


class StoreSettings(SourceSettings, frozen=True):
    socket: Path
    adapter_cache: Path
    disk_bytes: int = Flags.adapter_disk
    # How long a fetched adapter is safe from eviction. Servers that share a cache must agree on it.
    lease_seconds: float = 60
    json_output: bool = False
    otlp_endpoint: str | None = None
    # Node 0's store, on any other node.
    upstream_socket: Path | None = None

    @classmethod
    def from_flags(
        cls, flags: Flags, socket: Path, hub_cache: Path, upstream_socket: Path | None = None
    ) -> Self:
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
            adapter_roots=tuple(flags.adapter_root or ()),
            adapter_buckets=tuple(flags.adapter_bucket or ()),
            startup_s3_ids=tuple(each for source, each in startup_adapters(flags) if source == "s3"),
            disk_bytes=flags.adapter_disk,
            max_adapter_bytes=min(flags.adapter_max_size, flags.adapter_disk),
            recheck_seconds=flags.adapter_recheck_s,
            grace_seconds=flags.adapter_grace_s,
            timeout_seconds=flags.adapter_timeout_s,
            json_output=flags.json_output,
            otlp_endpoint=collector_url(flags),
            upstream_socket=upstream_socket,
        )

    def command(self) -> list[str]:
        return [sys.executable, "-P", "-m", "graft_launcher.store", self.model_dump_json()]
