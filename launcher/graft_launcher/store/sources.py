"""Every source of adapters behind one call, for the store's service and for `graft check`."""

import os
from typing import Protocol

from huggingface_hub.constants import is_offline_mode

from graft_launcher.store.cache import AdapterCache, CachedAdapter
from graft_launcher.store.errors import AdapterError
from graft_launcher.store.hub import Hub, OfflineHub
from graft_launcher.store.hub_access import server_token
from graft_launcher.store.local import LocalSource
from graft_launcher.store.pbase import Predibase
from graft_launcher.store.remote import RemoteSource
from graft_launcher.store.s3 import S3
from graft_launcher.store.settings import SourceSettings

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

    async def fetch(
        self, source: str, adapter_id: str, token: str | None, digest: str | None = None
    ) -> CachedAdapter:
        adapter = await self._source(source, adapter_id).fetch(adapter_id, token, digest)
        if digest and adapter.digest != digest:
            raise AdapterError(
                f"Adapter {adapter_id!r} has no version {digest[:64]!r} on this server: it never had that "
                f"digest here, or the copy has been evicted. Its current version is {adapter.digest}."
            )
        return adapter

    def ids_within(self, source: str, adapter_id: str, token: str | None) -> list[str]:
        return self._source(source, adapter_id).ids_within(adapter_id, token)

    def _source(self, source: str, adapter_id: str) -> AdapterSource:
        if not adapter_id or not adapter_id.isprintable() or len(adapter_id.encode()) > MAX_ID_BYTES:
            raise AdapterError(f"An adapter id must be printable text of 1 to {MAX_ID_BYTES} bytes.")
        if source not in self._sources:
            raise AdapterError(
                f"Adapter source {source[:32]!r} is not served: use {', '.join(self._sources)}."
            )
        return self._sources[source]
