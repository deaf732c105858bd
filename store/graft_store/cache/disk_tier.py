"""Keeps the cache within its size, by evicting the adapters that were used longest ago.

Any use leases an adapter for a while, from every server that shares the cache. To hold one is to renew its
lease, so a server that dies leaves nothing pinned.
"""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from graft_store.cache.adapters import DIGEST, AdapterCache

logger = logging.getLogger(__name__)

RENEWALS_PER_LEASE = 4


class Entry(NamedTuple):
    size: int
    last_use: float


class DiskTier:
    def __init__(self, cache: AdapterCache, max_bytes: int, lease_seconds: float) -> None:
        self.max_bytes = max_bytes
        self._cache = cache
        self._lease_seconds = lease_seconds
        self._held: frozenset[str] = frozenset()
        # The oldest first. Other servers' doings show here after the next scan.
        self._entries: OrderedDict[str, Entry] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()
        self._overfull = threading.Event()

    def usage(self) -> tuple[int, int]:
        """The number of adapters, and their bytes."""
        with self._lock:
            return len(self._entries), self._bytes

    def note_use(self, digest: str) -> None:
        entry = self._entries.get(digest)
        size = entry.size if entry else self._cache.size(digest)
        with self._lock:
            self._forget(digest)
            self._entries[digest] = Entry(size, time.time())
            self._bytes += size
            if self._bytes > self.max_bytes:
                self._overfull.set()

    def hold(self, digests: Iterable[str]) -> None:
        before, self._held = self._held, frozenset(filter(DIGEST.fullmatch, digests))
        for digest in self._held - before:
            self._cache.touch(digest)

    def maintain(self) -> None:
        """Runs for ever, on a thread of its own, so that no request waits for a scan or an eviction."""
        next_scan, last_fault = 0.0, None
        while True:
            self._overfull.clear()
            try:
                if time.monotonic() >= next_scan:
                    next_scan = time.monotonic() + self._lease_seconds / RENEWALS_PER_LEASE
                    self.scan()
                    self.evict_to_fit()
                    self._cache.check_writable()
                    last_fault = None
                else:
                    self.evict_to_fit()
            except OSError as error:
                if error.errno != last_fault:
                    logger.error("The adapter cache takes no new adapters until this is fixed: %s", error)
                last_fault = error.errno
            self._overfull.wait(next_scan - time.monotonic())

    def scan(self) -> None:
        """Renew the leases of held adapters, and learn what is on disk."""
        began = time.time()
        for digest in self._held:
            self._cache.touch(digest)
        found = OrderedDict[str, Entry]()
        for digest, last_use in sorted(self._cache.last_uses().items(), key=lambda item: item[1]):
            entry = self._entries.get(digest)
            found[digest] = Entry(entry.size if entry else self._cache.size(digest), last_use)
        with self._lock:
            for digest, entry in self._entries.items():
                if entry.last_use >= began:
                    found[digest] = entry
                    found.move_to_end(digest)
            self._entries, self._bytes = found, sum(entry.size for entry in found.values())
        self._cache.remove_abandoned_work()

    def evict_to_fit(self) -> None:
        expiry = time.time() - self._lease_seconds
        while True:
            with self._lock:
                if self._bytes <= self.max_bytes:
                    return
                digest, oldest = next(iter(self._entries.items()))
            if oldest.last_use > expiry:
                return
            if digest in self._held or not self._cache.evict(digest, expiry):
                self.note_use(digest)
                continue
            with self._lock:
                if self._entries.get(digest) is oldest:  # Otherwise it has just been fetched again.
                    self._forget(digest)

    def _forget(self, digest: str) -> None:
        if entry := self._entries.pop(digest, None):
            self._bytes -= entry.size
