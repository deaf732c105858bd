"""What a remote source says of an adapter."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from graft_store.cache.adapter_files import Reader

# Anything else cannot be sent in a header.
VALID_TOKEN = re.compile(r"[!-~]+")
REQUEST_SECONDS = 10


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
    # Every caller may read it, so one check stands for all tokens.
    is_public: bool
    # Asked after a download, where files can change one by one.
    is_current: Callable[[], bool] = lambda: True


class Remote(Protocol):
    """Its calls block. They raise SourceDownError for a passing fault, and AdapterError for a refusal."""

    def current_version(self, adapter_id: str, token: str | None) -> RemoteVersion: ...

    def ids_within(self, adapter_id: str, token: str | None) -> list[str]: ...
