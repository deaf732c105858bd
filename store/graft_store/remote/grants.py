"""Who may read a remote adapter: each check of its source is remembered, and outlasts an outage."""

import asyncio
import contextlib
import hashlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from cachetools import LRUCache

from graft_store.errors import AdapterError, SourceDownError, UnavailableError
from graft_store.remote.retries import FOR_ADAPTERS
from graft_store.remote.version import RemoteVersion
from graft_store.settings import SourceSettings
from graft_store.single_flight import SingleFlight

logger = logging.getLogger(__name__)

CHECK_SECONDS = 45
# How long a caller who could use the cached version waits for a source that is silent.
STALE_FALLBACK_SECONDS = 3
REMEMBERED_GRANTS = 16384

# The id, and a hash of the caller's token. None in its place stands for every caller.
GrantKey = tuple[str, bytes | None]


@dataclass
class Grant:
    key: GrantKey
    version: RemoteVersion
    recheck_at: float
    expires_at: float
    # What its callers were last served.
    digest: str | None
    # When a newer version first failed to download, and whether it has since the last check.
    failing_since: float | None = None
    failed_lately: bool = False


class Grants:
    def __init__(self, check: Callable[[str, str | None], RemoteVersion], settings: SourceSettings) -> None:
        self._current_version = check
        self._settings = settings
        self._grants: LRUCache[GrantKey, Grant] = LRUCache(REMEMBERED_GRANTS)
        # By token, as sources count: when the time that it was told to wait is over, and the cause.
        self._rate_limits: LRUCache[bytes | None, tuple[float, str]] = LRUCache(REMEMBERED_GRANTS)
        self._lock = threading.Lock()
        # A lane for each token, so that one which must wait leaves threads for the others.
        self._checks: SingleFlight[Grant] = SingleFlight(threads=128, threads_per_lane=32)
        # By id: a check that may show it to be public.
        self._public_probes: dict[str, asyncio.Event] = {}

    async def access(self, adapter_id: str, token: str | None) -> Grant:
        key = (adapter_id, hashlib.sha256((token or "").encode()).digest())
        grant = self._unexpired(key)
        if grant and time.monotonic() < grant.recheck_at:
            return grant
        try:
            async with asyncio.timeout(STALE_FALLBACK_SECONDS if grant else CHECK_SECONDS):
                return await self._check_unless_public(key, token, bool(grant and grant.key == key))
        except TimeoutError:
            failure = SourceDownError(adapter_id, "its source did not answer")
        except SourceDownError as error:
            failure = error
        grant = self._unexpired(key)
        if grant is None:
            raise failure
        if time.monotonic() >= grant.recheck_at:
            logger.warning("Callers who were allowed keep the cached version. %s", failure)
            grant.recheck_at = time.monotonic() + self._settings.recheck_seconds
        return grant

    def revoke(self, *keys: GrantKey) -> None:
        with self._lock:
            for key in keys:
                self._grants.pop(key, None)

    async def _check_unless_public(self, key: GrantKey, token: str | None, is_private: bool) -> Grant:
        adapter_id, token_hash = key
        if not is_private and (probe := self._public_probes.get(adapter_id)):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(probe.wait(), STALE_FALLBACK_SECONDS)
            if (grant := self._unexpired(key)) and time.monotonic() < grant.recheck_at:
                return grant
        own = asyncio.Event()
        self._public_probes.setdefault(adapter_id, own)
        try:
            return await self._checks.run(key, lambda: self._check(key, token), lane=token_hash)
        finally:
            own.set()
            if self._public_probes.get(adapter_id) is own:
                del self._public_probes[adapter_id]

    def _check(self, key: GrantKey, token: str | None) -> Grant:
        """Keeps the grants up to date itself, since the answer may come after its callers have left."""
        public = (key[0], None)
        try:
            version = FOR_ADAPTERS.run(lambda: self._ask_source(key, token))
        except UnavailableError:
            raise
        except AdapterError:
            self.revoke(key, public)
            raise
        earlier = self._unexpired(key)
        recheck_at = time.monotonic() + self._settings.recheck_seconds
        grant = Grant(
            public if version.is_public else key,
            version,
            recheck_at,
            recheck_at + self._settings.grace_seconds,
            earlier.digest if earlier else None,
            earlier.failing_since if earlier else None,
        )
        with self._lock:
            self._grants.pop(key if version.is_public else public, None)
            self._grants[grant.key] = grant
        return grant

    def _ask_source(self, key: GrantKey, token: str | None) -> RemoteVersion:
        adapter_id, token_hash = key
        with self._lock:
            until, cause = self._rate_limits.get(token_hash, (0, ""))
        if (left := until - time.monotonic()) > 0:
            raise SourceDownError(adapter_id, cause, retry_after=left)
        try:
            return self._current_version(adapter_id, token)
        except SourceDownError as error:
            if error.refused_token:
                self.revoke(key)
            if error.retry_after:
                with self._lock:
                    self._rate_limits[token_hash] = (time.monotonic() + error.retry_after, error.cause)
            raise

    def _unexpired(self, key: GrantKey) -> Grant | None:
        with self._lock:
            grant = self._grants.get((key[0], None)) or self._grants.get(key)
        return grant if grant and time.monotonic() < grant.expires_at else None
