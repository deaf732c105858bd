"""Every source of adapters behind one call, for the store's service and for `graft check`."""

import contextlib
import os
from typing import Protocol

from huggingface_hub.constants import is_offline_mode

from graft_store.cache.adapters import AdapterCache, CachedAdapter
from graft_store.errors import AdapterError
from graft_store.remote.source import RemoteSource
from graft_store.settings import SourceSettings
from graft_store.sources.allowlist import s3_prefix
from graft_store.sources.hub import Hub, OfflineHub
from graft_store.sources.hub_access import server_token
from graft_store.sources.local import CachedRepositoryError, LocalSource
from graft_store.sources.pbase import Predibase
from graft_store.sources.s3 import S3

# Messages quote the id, and gRPC drops a status of more than a few kilobytes.
MAX_ID_BYTES = 1024


class AdapterSource(Protocol):
    async def fetch(self, adapter_id: str, token: str | None, digest: str | None) -> CachedAdapter:
        """The version with this digest if the id has had it and it is on disk, else the current one."""

    def ids_within(self, adapter_id: str, token: str | None) -> list[str]:
        """The adapters at any depth of a folder that is not one itself. Blocks."""


class Sources:
    def __init__(self, cache: AdapterCache, settings: SourceSettings) -> None:
        shared_token = server_token() if os.environ.get("LORAX_USE_GLOBAL_HF_TOKEN") == "1" else None
        hub, s3 = Hub(settings.hub_cache, shared_token), S3(os.environ)
        self._sources: dict[str, AdapterSource] = {
            "hub": OfflineHub(cache, settings) if is_offline_mode() else RemoteSource(hub, cache, settings),
            "local": LocalSource(cache, settings),
            "s3": RemoteSource(s3, cache, settings),
            "pbase": RemoteSource(Predibase(s3, os.environ), cache, settings),
        }
        self._callers_folders = LocalSource(cache, settings, for_callers=True)
        self._s3 = s3
        self._callers_prefixes = tuple(
            map(s3_prefix, settings.adapter_buckets or _usual_places(s3, settings))
        )

    async def fetch(
        self, source: str, adapter_id: str, token: str | None, digest: str | None = None
    ) -> CachedAdapter:
        """For the operator, who may name any place."""
        adapter = await self._source(source, adapter_id).fetch(adapter_id, token, digest)
        return _as_pinned(adapter_id, adapter, digest)

    async def fetch_for_caller(
        self, source: str, adapter_id: str, token: str | None, digest: str | None
    ) -> CachedAdapter:
        """Folders and buckets are read with the server's own rights, so only those that were meant."""
        _check_id(adapter_id)
        if source == "local":
            try:
                return _as_pinned(
                    adapter_id, await self._callers_folders.fetch(adapter_id, token, digest), digest
                )
            except CachedRepositoryError as snapshot:
                source, adapter_id = "hub", snapshot.hub_id
        elif source == "s3":
            folder = self._s3.locate(adapter_id, adapter_id)
            if not f"{folder.bucket}/{folder.prefix}".startswith(self._callers_prefixes):
                raise AdapterError(
                    f"Adapter {adapter_id!r} is not in a bucket that this server opens to callers: "
                    "its operator can name the bucket with --adapter-bucket."
                )
            token = None  # All callers share one check, and one wait when S3 asks for it.
        return await self.fetch(source, adapter_id, token, digest)

    def ids_within(self, source: str, adapter_id: str, token: str | None) -> list[str]:
        return self._source(source, adapter_id).ids_within(adapter_id, token)

    def _source(self, source: str, adapter_id: str) -> AdapterSource:
        _check_id(adapter_id)
        if source not in self._sources:
            raise AdapterError(
                f"Adapter source {source[:32]!r} is not served: use {', '.join(self._sources)}."
            )
        return self._sources[source]


def _check_id(adapter_id: str) -> None:
    if not adapter_id or not adapter_id.isprintable() or len(adapter_id.encode()) > MAX_ID_BYTES:
        raise AdapterError(f"An adapter id must be printable text of 1 to {MAX_ID_BYTES} bytes.")


def _as_pinned(adapter_id: str, adapter: CachedAdapter, digest: str | None) -> CachedAdapter:
    if digest and adapter.digest != digest:
        raise AdapterError(
            f"Adapter {adapter_id!r} has no version {digest[:64]!r} on this server: it never had that "
            f"digest here, or the copy has been evicted. Its current version is {adapter.digest}."
        )
    return adapter


def _usual_places(s3: S3, settings: SourceSettings) -> list[str]:
    """The places in S3 that the operator has named for adapters in other ways than --adapter-bucket."""
    home = s3.home()
    places = [home] if home else []
    for adapter_id in settings.startup_s3_ids:
        with contextlib.suppress(AdapterError):  # Its own fetch says what is wrong with it.
            if not home or adapter_id.startswith("s3://"):
                places.append(s3.locate(adapter_id, adapter_id).bucket)
    return places
