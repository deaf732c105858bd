"""The only source on any node but the first: node 0's store, which has already checked the caller."""

from collections.abc import Iterator
from pathlib import Path

import grpc

from graft_proto.store_pb2 import AdapterFile
from graft_proto.store_pb2_grpc import StoreStub
from graft_store.cache.adapters import AdapterCache, CachedAdapter
from graft_store.errors import AdapterError
from graft_store.single_flight import SingleFlight

COPIES_AT_ONCE = 8


class Mirror:
    def __init__(self, cache: AdapterCache, upstream_socket: Path, timeout_seconds: float) -> None:
        self._cache = cache
        self._upstream = f"unix:{upstream_socket}"
        self._timeout = timeout_seconds
        self._copies = SingleFlight[CachedAdapter](COPIES_AT_ONCE)

    async def fetch(self, digest: str) -> CachedAdapter:
        if present := self._cache.find_verified(digest):
            return present
        return await self._copies.run(digest, lambda: self._cache.find(digest) or self._copy(digest))

    def _copy(self, digest: str) -> CachedAdapter:
        # A connection of its own, which owes nothing to an earlier link's failures.
        with grpc.insecure_channel(self._upstream, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            store = StoreStub(channel)

            def read(name: str) -> Iterator[bytes]:
                chunks = store.ReadFile(AdapterFile(digest=digest, name=name), timeout=self._timeout)
                return (chunk.data for chunk in chunks)

            try:
                files = store.ListFiles(
                    AdapterFile(digest=digest), timeout=self._timeout, wait_for_ready=True
                )
                if any(Path(name).is_absolute() or ".." in Path(name).parts for name in files.names):
                    raise AdapterError("node 0 lists a file outside the adapter's folder.")
                copy = self._cache.add(list(files.names), read, verify=lambda: None)
            except grpc.RpcError as error:
                raise AdapterError(
                    f"it could not be copied from node 0 ({error.details()}). Try again."
                ) from None
        if copy.digest != digest:
            raise AdapterError("its copy from node 0 arrived damaged. Try again.")
        return copy
