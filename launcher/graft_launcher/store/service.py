"""The store's gRPC service: picks the source, and turns failures into messages for the caller."""

import logging
import os
from collections.abc import Mapping
from typing import Protocol

import grpc

from graft_launcher.errors import LaunchError
from graft_launcher.store.adapter_files import AdapterError
from graft_launcher.store.cache import AdapterCache, CachedAdapter
from graft_launcher.store.hub import HubSource
from graft_launcher.store.hub_access import server_token
from graft_launcher.store.local import LocalSource
from graft_launcher.store.settings import StoreSettings
from graft_proto.store_pb2 import AdapterLocation, StoredAdapter
from graft_proto.store_pb2_grpc import StoreServicer, add_StoreServicer_to_server

logger = logging.getLogger(__name__)

# Messages quote the id, and gRPC drops a status of more than a few kilobytes.
MAX_ID_BYTES = 1024


class AdapterSource(Protocol):
    async def fetch(self, adapter_id: str, token: str | None) -> CachedAdapter: ...


class StoreService(StoreServicer):
    def __init__(self, sources: Mapping[str, AdapterSource]) -> None:
        self._sources = sources

    async def FetchAdapter(
        self, request: AdapterLocation, context: "grpc.aio.ServicerContext[AdapterLocation, StoredAdapter]"
    ) -> StoredAdapter:
        try:
            adapter = await self._fetch(request)
        except AdapterError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except OSError as error:
            logger.error("Adapter %r could not be stored: %s", request.id, error)
            message = f"Adapter {request.id!r} could not be stored: {error.strerror or 'see the server log'}."
            await context.abort(grpc.StatusCode.INTERNAL, message)
        return StoredAdapter(digest=adapter.digest, folder=str(adapter.folder))

    async def _fetch(self, location: AdapterLocation) -> CachedAdapter:
        if not location.id or not location.id.isprintable() or len(location.id.encode()) > MAX_ID_BYTES:
            raise AdapterError(f"An adapter id must be printable text of 1 to {MAX_ID_BYTES} bytes.")
        if location.source not in self._sources:
            raise AdapterError(
                f"Adapter source {location.source[:32]!r} is not served: use {' or '.join(self._sources)}."
            )
        return await self._sources[location.source].fetch(location.id, location.token or None)


async def serve(settings: StoreSettings) -> None:
    try:
        cache = AdapterCache(settings.adapter_cache)
    except OSError as error:
        raise LaunchError(
            f"Cannot keep adapters in {settings.adapter_cache}: {error.strerror}. "
            "Choose a writable folder with --adapter-cache."
        ) from None
    shared_token = server_token() if os.environ.get("LORAX_USE_GLOBAL_HF_TOKEN") == "1" else None
    local = LocalSource(cache, settings.hub_cache)
    hub = HubSource(cache, local, settings.hub_cache, settings.recheck_seconds, shared_token)
    server = grpc.aio.server()
    add_StoreServicer_to_server(StoreService({"hub": hub, "local": local}), server)
    server.add_insecure_port(f"unix:{settings.socket}")
    await server.start()
    await server.wait_for_termination()
