"""The router names adapters by their folders on node 0. Elsewhere, the node's own store has the copies."""

from dataclasses import replace
from pathlib import Path

import grpc
from grpc_interceptor.exceptions import Unavailable

from graft_proto.store_pb2 import AdapterLocation
from graft_proto.store_pb2_grpc import StoreStub
from graft_server.adapters.merging import Merge


class Mirror:
    def __init__(self, socket: str) -> None:
        self._store = StoreStub(grpc.insecure_channel(f"unix:{socket}"))

    def own_copy(self, files: Path | Merge) -> Path | Merge:
        if isinstance(files, Merge):
            return replace(files, folders=list(map(self._fetch, files.folders)))
        return self._fetch(files)

    def _fetch(self, folder: Path) -> Path:
        digest = folder.name
        try:
            # The launcher replaces a store that has died.
            stored = self._store.FetchAdapter(AdapterLocation(id=digest, digest=digest), wait_for_ready=True)
        except grpc.RpcError as error:
            # Node 0 has these files, so the caller is not to blame.
            raise Unavailable(f"On another node: {error.details()}") from None
        return Path(stored.folder)
