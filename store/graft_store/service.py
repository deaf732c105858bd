"""The store's gRPC service: turns failures into messages for the caller."""

import asyncio
import logging
import math
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import grpc

from graft_common.errors import LaunchError
from graft_proto import store_pb2 as pb
from graft_proto.store_pb2_grpc import StoreServicer, add_StoreServicer_to_server
from graft_store.cache.adapter_files import read_chunks
from graft_store.cache.adapters import AdapterCache
from graft_store.cache.disk_tier import DiskTier
from graft_store.errors import AdapterError, ImageError, UnavailableError
from graft_store.images.fetcher import ImageFetcher
from graft_store.images.inspection import inspect_image
from graft_store.settings import ImageSettings, StoreSettings
from graft_store.sources.mirror import Mirror
from graft_store.sources.registry import Sources

logger = logging.getLogger(__name__)

# Each may hold four bytes for each of an image's pixels.
DECODING_THREADS = 2


class StoreService(StoreServicer):
    def __init__(
        self, sources: Sources | Mirror, cache: AdapterCache, disk: DiskTier, images: ImageSettings
    ) -> None:
        self._cache = cache
        self._sources = sources
        self._disk = disk
        self._images = images
        self._decoders = ThreadPoolExecutor(DECODING_THREADS)

    async def FetchAdapter(
        self,
        request: pb.AdapterLocation,
        context: "grpc.aio.ServicerContext[pb.AdapterLocation, pb.StoredAdapter]",
    ) -> pb.StoredAdapter:
        try:
            if isinstance(self._sources, Mirror):
                adapter = await self._sources.fetch(request.digest)
            else:
                fetch = self._sources.fetch if request.by_operator else self._sources.fetch_for_caller
                adapter = await fetch(
                    request.source, request.id, request.token or None, request.digest or None
                )
        except UnavailableError as error:
            told = (("retry-after", str(math.ceil(error.retry_after))),) if error.retry_after else ()
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error), told)
        except AdapterError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except OSError as error:
            logger.error("Adapter %r could not be stored: %s", request.id, error)
            message = f"Adapter {request.id!r} could not be stored: {error.strerror or 'see the server log'}."
            await context.abort(grpc.StatusCode.UNAVAILABLE, message)
        self._disk.note_use(adapter.digest)
        return pb.StoredAdapter(digest=adapter.digest, folder=str(adapter.folder))

    async def HoldAdapters(self, request: pb.HeldAdapters, context: object) -> pb.HoldAdaptersReply:
        self._disk.hold(request.digests)
        return pb.HoldAdaptersReply()

    async def DescribeCache(self, request: pb.DescribeCacheRequest, context: object) -> pb.CacheUse:
        adapters, size = self._disk.usage()
        return pb.CacheUse(adapters=adapters, bytes=size, max_bytes=self._disk.max_bytes)

    async def ListFiles(
        self, request: pb.AdapterFile, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> pb.FileNames:
        return pb.FileNames(names=await self._files(request.digest, context))

    async def ReadFile(
        self, request: pb.AdapterFile, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> AsyncIterator[pb.FileChunk]:
        file = (await self._files(request.digest, context)).get(request.name)
        if file is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the adapter has no such file")
        chunks = read_chunks(file)
        while data := await asyncio.to_thread(lambda: next(chunks, b"")):
            yield pb.FileChunk(data=data)

    async def CheckImage(
        self,
        request: pb.ImageLocation,
        context: "grpc.aio.ServicerContext[pb.ImageLocation, pb.CheckedImage]",
    ) -> pb.CheckedImage:
        file, loop = Path(request.path), asyncio.get_running_loop()
        try:
            if request.HasField("url"):
                await self._fetcher.fetch(request.url, file)
            image = await loop.run_in_executor(self._decoders, inspect_image, file, self._images.max_pixels)
        except ImageError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except OSError as error:
            await context.abort(
                grpc.StatusCode.UNAVAILABLE, f"the server cannot keep an image: {error.strerror}"
            )
        return pb.CheckedImage(**asdict(image))

    @cached_property
    def _fetcher(self) -> ImageFetcher:
        return ImageFetcher(self._images)

    async def _files(self, digest: str, context: "grpc.aio.ServicerContext[Any, Any]") -> dict[str, Path]:
        adapter = await asyncio.to_thread(self._cache.find, digest)
        if adapter is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "its disk no longer has the adapter")
        files = (file for file in adapter.folder.rglob("*") if file.is_file())
        return {str(file.relative_to(adapter.folder)): file for file in files}


def _tracing_interceptors(endpoint: str | None) -> list[Any]:
    if not endpoint:
        return []
    from opentelemetry.instrumentation.grpc import aio_server_interceptor

    from graft_common.traces import is_traced, start_tracing

    provider = start_tracing(endpoint, "graft-store", {})
    return [aio_server_interceptor(provider, is_traced)]  # type: ignore[no-untyped-call]


async def serve(settings: StoreSettings) -> None:
    try:
        cache = AdapterCache(settings.adapter_cache)
    except OSError as error:
        raise LaunchError(
            f"Cannot keep adapters in {settings.adapter_cache}: {error.strerror}. "
            "Choose a writable folder with --adapter-cache."
        ) from None
    disk = DiskTier(cache, settings.disk_bytes, settings.lease_seconds)
    threading.Thread(target=disk.maintain, daemon=True).start()
    server = grpc.aio.server(interceptors=_tracing_interceptors(settings.otlp_endpoint))
    upstream = settings.upstream_socket
    sources = Mirror(cache, upstream, settings.timeout_seconds) if upstream else Sources(cache, settings)
    add_StoreServicer_to_server(StoreService(sources, cache, disk, settings.images), server)
    server.add_insecure_port(f"unix:{settings.socket}")
    await server.start()
    await server.wait_for_termination()
