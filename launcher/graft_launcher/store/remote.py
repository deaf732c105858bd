"""What all remote sources share: remembered access, the grace period, and bounded, retried downloads."""

import asyncio
import contextlib
import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import tenacity
from cachetools import LRUCache

from graft_launcher.store.adapter_files import Reader, check_size
from graft_launcher.store.cache import AdapterCache, CachedAdapter
from graft_launcher.store.errors import AdapterError, FilesChangedError, SourceDownError
from graft_launcher.store.settings import SourceSettings
from graft_launcher.store.shared_work import SharedWork

logger = logging.getLogger(__name__)

# Anything else cannot be sent in a header.
VALID_TOKEN = re.compile(r"[!-~]+")
ATTEMPTS = 3
REQUEST_SECONDS = 10
CHECK_SECONDS = 45
# How long a caller who could use the cached version waits for a source that is silent.
PATIENCE_SECONDS = 3
REMEMBERED_GRANTS = 16384

retried = tenacity.retry(
    retry=tenacity.retry_if_exception_type(SourceDownError),
    stop=tenacity.stop_after_attempt(ATTEMPTS),
    wait=tenacity.wait_random_exponential(multiplier=0.4),
    reraise=True,
)


@dataclass(frozen=True)
class RemoteVersion:
    """The version that an id has now, which a caller has been allowed to read."""

    # The id in full, with its source and server.
    name: str
    # Stands for these contents and no others.
    origin: str
    # Of the adapter's files. None where the source does not say.
    sizes: Mapping[str, int | None]
    read: Reader
    # Asked after a download, where files can change one by one.
    is_current: Callable[[], bool] = lambda: True


class Remote(Protocol):
    """Its calls block. They raise SourceDownError for a passing fault, and AdapterError for a refusal."""

    def current_version(self, adapter_id: str, token: str | None) -> RemoteVersion: ...

    def ids_within(self, adapter_id: str, token: str | None) -> list[str]: ...


@dataclass
class Grant:
    version: RemoteVersion
    recheck_at: float
    expires_at: float
    # What this caller was last served.
    digest: str | None
    # When a newer version first failed to download, and whether it has since the last check.
    failing_since: float | None = None
    failed_lately: bool = False


# The id, and a hash of the caller's token.
GrantKey = tuple[str, bytes]


class RemoteSource:
    def __init__(self, remote: Remote, cache: AdapterCache, settings: SourceSettings) -> None:
        self._remote = remote
        self._cache = cache
        self._settings = settings
        self._grants: LRUCache[GrantKey, Grant] = LRUCache(REMEMBERED_GRANTS)
        self._grants_lock = threading.Lock()
        # Apart, so that slow downloads cannot hold up the callers of adapters that are already here.
        self._checks: SharedWork[Grant] = SharedWork(threads=32)
        self._downloads: SharedWork[CachedAdapter] = SharedWork(threads=16)
        self._finds: SharedWork[CachedAdapter | None] = SharedWork(threads=16)

    async def fetch(self, adapter_id: str, token: str | None, digest: str | None) -> CachedAdapter:
        key = (adapter_id, hashlib.sha256((token or "").encode()).digest())
        for _ in range(ATTEMPTS):
            grant = await self._access(key, token)
            name = grant.version.name
            if digest and self._cache.was_known_as(digest, name) and (pinned := await self._find(digest)):
                return pinned
            try:
                adapter = await self._newest_or_earlier(adapter_id, grant)
            except FilesChangedError:
                grant.recheck_at = 0
                continue
            except SourceDownError:
                raise
            except AdapterError:
                self._set_grant(key, None)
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
            async with asyncio.timeout(PATIENCE_SECONDS if earlier and since else None):
                adapter = await self._obtain(adapter_id, grant.version)
        except (SourceDownError, TimeoutError) as error:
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
        return retried(self._remote.ids_within)(adapter_id, token)

    async def _access(self, key: GrantKey, token: str | None) -> Grant:
        grant = self._unexpired_grant(key)
        if grant and time.monotonic() < grant.recheck_at:
            return grant
        try:
            async with asyncio.timeout(PATIENCE_SECONDS if grant else CHECK_SECONDS):
                return await self._checks.run(key, lambda: self._check(key, token))
        except TimeoutError:
            failure = SourceDownError(key[0], "its source did not answer")
        except SourceDownError as error:
            failure = error
        grant = self._unexpired_grant(key)
        if grant is None:
            raise failure
        if time.monotonic() >= grant.recheck_at:
            logger.warning("Callers who were allowed keep the cached version. %s", failure)
            grant.recheck_at = time.monotonic() + self._settings.recheck_seconds
        return grant

    def _check(self, key: GrantKey, token: str | None) -> Grant:
        """Keeps the grants up to date itself, since the answer may come after its callers have left."""
        try:
            version = retried(self._remote.current_version)(key[0], token)
        except SourceDownError:
            raise
        except AdapterError:
            self._set_grant(key, None)
            raise
        earlier = self._unexpired_grant(key)
        recheck_at = time.monotonic() + self._settings.recheck_seconds
        grant = Grant(
            version,
            recheck_at,
            recheck_at + self._settings.grace_seconds,
            earlier.digest if earlier else None,
            earlier.failing_since if earlier else None,
        )
        self._set_grant(key, grant)
        return grant

    def _unexpired_grant(self, key: GrantKey) -> Grant | None:
        with self._grants_lock:
            grant = self._grants.get(key)
        return grant if grant and time.monotonic() < grant.expires_at else None

    def _set_grant(self, key: GrantKey, grant: Grant | None) -> None:
        with self._grants_lock:
            self._grants.pop(key, None)
            if grant:
                self._grants[key] = grant

    async def _find(self, digest: str | None) -> CachedAdapter | None:
        if digest is None:
            return None
        return self._cache.find_trusted(digest) or await self._finds.run(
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
                    version.origin, lambda: retried(self._download)(adapter_id, version, deadline)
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
                raise SourceDownError(adapter_id, f"its {name} did not arrive whole")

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
