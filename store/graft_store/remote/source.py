"""What all remote sources share: bounded, retried downloads, and the earlier version while they fail."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

from graft_store.cache.adapter_files import check_size
from graft_store.cache.adapters import AdapterCache, CachedAdapter
from graft_store.errors import AdapterError, FilesChangedError, SourceDownError, UnavailableError
from graft_store.remote.grants import STALE_FALLBACK_SECONDS, Grant, Grants
from graft_store.remote.retries import FOR_ADAPTERS
from graft_store.remote.version import Remote, RemoteVersion
from graft_store.settings import SourceSettings
from graft_store.single_flight import SingleFlight

logger = logging.getLogger(__name__)


class RemoteSource:
    def __init__(self, remote: Remote, cache: AdapterCache, settings: SourceSettings) -> None:
        self._remote = remote
        self._cache = cache
        self._settings = settings
        self._grants = Grants(remote.current_version, settings)
        # Apart, so that slow downloads cannot hold up the callers of adapters that are already here.
        self._downloads: SingleFlight[CachedAdapter] = SingleFlight(threads=16)
        self._finds: SingleFlight[CachedAdapter | None] = SingleFlight(threads=16)

    async def fetch(self, adapter_id: str, token: str | None, digest: str | None) -> CachedAdapter:
        for _ in range(FOR_ADAPTERS.attempts):
            grant = await self._grants.access(adapter_id, token)
            name = grant.version.name
            if digest and self._cache.was_known_as(digest, name) and (pinned := await self._find(digest)):
                return pinned
            try:
                adapter = await self._newest_or_earlier(adapter_id, grant)
            except FilesChangedError:
                grant.recheck_at = 0
                continue
            except UnavailableError:
                raise
            except AdapterError:
                self._grants.revoke(grant.key)
                raise
            grant.digest = adapter.digest
            self._cache.record(adapter.digest, name)
            return adapter
        raise FilesChangedError(adapter_id)

    async def _newest_or_earlier(self, adapter_id: str, grant: Grant) -> CachedAdapter:
        """While a new version fails to download, the earlier one serves for the grace period."""
        since = grant.failing_since
        in_grace = time.monotonic() < (since or time.monotonic()) + self._settings.grace_seconds
        earlier = await self._find(grant.digest) if in_grace else None
        if earlier and grant.failed_lately:
            return earlier
        try:
            async with asyncio.timeout(STALE_FALLBACK_SECONDS if earlier and since else None):
                adapter = await self._obtain(adapter_id, grant.version)
        except (SourceDownError, OSError) as error:  # A timeout is an OSError, as a full disk is.
            if earlier is None:
                raise
            logger.warning(
                "The earlier version of %r serves, as the new one does not download. %s", adapter_id, error
            )
            grant.failing_since, grant.failed_lately = since or time.monotonic(), True
            return earlier
        grant.failing_since = None
        return adapter

    def ids_within(self, adapter_id: str, token: str | None) -> list[str]:
        return FOR_ADAPTERS.run(lambda: self._remote.ids_within(adapter_id, token))

    async def _find(self, digest: str | None) -> CachedAdapter | None:
        if digest is None:
            return None
        return self._cache.find_verified(digest) or await self._finds.run(
            digest, lambda: self._cache.find(digest)
        )

    async def _obtain(self, adapter_id: str, version: RemoteVersion) -> CachedAdapter:
        if adapter := await self._find(self._cache.digest_of(version.origin)):
            return adapter
        seconds = self._settings.timeout_seconds
        deadline = time.monotonic() + seconds
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await self._downloads.run(
                    version.origin,
                    lambda: FOR_ADAPTERS.run(lambda: self._download(adapter_id, version, deadline)),
                )
        raise SourceDownError(adapter_id, f"its download took over {seconds:g} s (--adapter-timeout-s)")

    def _download(self, adapter_id: str, version: RemoteVersion, deadline: float) -> CachedAdapter:
        limit, total = self._settings.max_adapter_bytes, 0

        def read(name: str) -> Iterator[bytes]:
            nonlocal total
            before = total
            for chunk in version.read(name):
                total += len(chunk)
                check_size(adapter_id, total, limit)
                if time.monotonic() > deadline:
                    raise TimeoutError
                yield chunk
            if version.sizes[name] not in (None, total - before):
                raise SourceDownError(adapter_id, f"its {name} arrived incomplete")

        def verify() -> None:
            if not version.is_current():
                raise FilesChangedError(adapter_id)

        # A download that waited for its turn may have been done by now, here or by another server.
        if adapter := self._cache.find(self._cache.digest_of(version.origin) or ""):
            return adapter
        check_size(adapter_id, sum(size or 0 for size in version.sizes.values()), limit)
        adapter = self._cache.add(version.sizes, read, verify)
        self._cache.record_origin(adapter.digest, version.origin)
        return adapter
