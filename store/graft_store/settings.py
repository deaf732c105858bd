"""What the launcher tells the store's process."""

import sys
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from graft_common.sizes import GIB, MIB

Source = Literal["hub", "local", "s3", "pbase"]

DEFAULT_MAX_ADAPTER_BYTES = 16 * GIB
DEFAULT_DISK_BYTES = 50 * GIB
DEFAULT_RECHECK_SECONDS = 30
DEFAULT_GRACE_SECONDS = 3600
DEFAULT_TIMEOUT_SECONDS = 600
DEFAULT_MAX_IMAGE_BYTES = 20 * MIB
DEFAULT_MAX_IMAGE_PIXELS = 64_000_000
DEFAULT_IMAGE_TIMEOUT_SECONDS = 10


class ImageSettings(BaseModel, frozen=True):
    max_bytes: int = DEFAULT_MAX_IMAGE_BYTES
    max_pixels: int = DEFAULT_MAX_IMAGE_PIXELS
    # Where a URL may lead.
    from_public_addresses: bool = True
    networks: tuple[IPv4Network | IPv6Network, ...] = ()
    timeout_seconds: float = DEFAULT_IMAGE_TIMEOUT_SECONDS


class SourceSettings(BaseModel, frozen=True):
    hub_cache: Path
    # What callers may name. Without roots, the working folder and the Hub cache stand for them.
    adapter_roots: tuple[Path, ...] = ()
    adapter_buckets: tuple[str, ...] = ()
    # Without buckets, callers may name those of these S3 ids, which the operator has loaded.
    startup_s3_ids: tuple[str, ...] = ()
    max_adapter_bytes: int = DEFAULT_MAX_ADAPTER_BYTES
    recheck_seconds: float = DEFAULT_RECHECK_SECONDS
    grace_seconds: float = DEFAULT_GRACE_SECONDS
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS


class StoreSettings(SourceSettings, frozen=True):
    socket: Path
    adapter_cache: Path
    disk_bytes: int = DEFAULT_DISK_BYTES
    # How long a fetched adapter is safe from eviction. Servers that share a cache must agree on it.
    lease_seconds: float = 60
    images: ImageSettings = ImageSettings()
    json_output: bool = False
    otlp_endpoint: str | None = None
    # Node 0's store, on any other node.
    upstream_socket: Path | None = None

    def command(self) -> list[str]:
        return [sys.executable, "-P", "-m", "graft_store", self.model_dump_json()]
