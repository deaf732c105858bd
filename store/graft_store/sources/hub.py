"""Adapters on the Hugging Face Hub: `org/name[/sub/folder][@revision]`.

Downloads go to the store's own cache and never to the Hub cache, which an offline server opens to all.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from graft_store.cache.adapter_files import (
    CONFIG,
    MEDUSA_WEIGHTS,
    MODEL_CONFIG,
    MODULES,
    adapter_folders,
    read_chunks,
    select_adapter_files,
    subfolder_id,
)
from graft_store.cache.adapters import AdapterCache, CachedAdapter
from graft_store.errors import AdapterError, SourceDownError
from graft_store.remote.retries import FOR_MODELS
from graft_store.remote.version import VALID_TOKEN, RemoteVersion
from graft_store.settings import SourceSettings
from graft_store.sources.hub_access import (
    HUB_FAILURES,
    cached_snapshot,
    is_denial,
    is_repository_id,
    outage,
)
from graft_store.sources.local import LocalSource
from graft_store.sources.progress import LoggedProgress


@dataclass(frozen=True)
class HubId:
    text: str
    repository: str
    # Empty, or a subfolder and a slash.
    prefix: str
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        path, at, revision = text.partition("@")
        parts = path.rstrip("/").split("/")
        repository = "/".join(parts[:2])
        if not is_repository_id(repository) or {"", ".", ".."} & {
            *parts,
            *(revision.split("/") if at else ()),
        }:
            raise AdapterError(
                f"Adapter {text!r} is not a Hub id such as 'org/name', 'org/name/folder' or "
                "'org/name@revision'. If it is a folder on the server, set adapter_source to local."
            )
        return cls(text, repository, "".join(f"{part}/" for part in parts[2:]), revision or None)


@dataclass(frozen=True)
class Listing:
    commit: str
    # Of the files under the id's prefix, by their names there.
    sizes: dict[str, int | None]
    # False, since None would let the library send the token of whoever runs the server.
    token: str | bool
    is_public: bool


class Hub:
    def __init__(self, hub_cache: Path, shared_token: str | None) -> None:
        self._hub_cache = hub_cache
        self._shared_token = shared_token

    def current_version(self, adapter_id: str, token: str | None) -> RemoteVersion:
        where = HubId.parse(adapter_id)
        listing = _list(where, token or self._shared_token)
        commit, credentials = listing.commit, listing.token

        def read(name: str) -> Iterator[bytes]:
            file = where.prefix + name
            if present := cached_snapshot(where.repository, file, commit, self._hub_cache):
                return read_chunks(present / Path(name).name)
            return _stream(
                where, huggingface_hub.hf_hub_url(where.repository, file, revision=commit), credentials
            )

        names = select_adapter_files(adapter_id, listing.sizes, read, _subfolder_id)
        place = f"hub:{constants.ENDPOINT}/{where.repository}/{where.prefix}"
        has_heads = not {MODEL_CONFIG, *MEDUSA_WEIGHTS}.isdisjoint(names)
        return RemoteVersion(
            name=f"{place}@{where.revision or 'main'}",
            # A cache may hold a copy of this commit that an earlier release made without these files.
            origin=f"{place}#{commit}" + "+modules" * (MODULES in names) + "+heads" * has_heads,
            sizes={name: listing.sizes[name] for name in names},
            read=read,
            is_public=listing.is_public,
        )

    def ids_within(self, adapter_id: str, token: str | None) -> list[str]:
        names = _list(HubId.parse(adapter_id), token or self._shared_token).sizes
        return [] if CONFIG in names else [_subfolder_id(adapter_id, each) for each in adapter_folders(names)]


class OfflineHub:
    """With HF_HUB_OFFLINE, what is in the Hub cache is for every caller, wherever --adapter-root is."""

    def __init__(self, cache: AdapterCache, settings: SourceSettings) -> None:
        self._hub_cache = settings.hub_cache
        self._folders = LocalSource(cache, settings.model_copy(update={"adapter_roots": ()}))

    async def fetch(self, adapter_id: str, token: str | None, digest: str | None) -> CachedAdapter:
        where = HubId.parse(adapter_id)
        snapshots = (
            cached_snapshot(where.repository, where.prefix + name, where.revision, self._hub_cache)
            for name in (CONFIG, *MEDUSA_WEIGHTS)
        )
        folder = next(filter(None, snapshots), None)
        if folder is None:
            raise AdapterError(
                f"Adapter {adapter_id!r} is not in the Hub cache, and HF_HUB_OFFLINE is set: "
                "fetch it beforehand with graft-server download-weights --adapter-id."
            )
        return await self._folders.fetch(str(folder), None, digest)

    def ids_within(self, adapter_id: str, token: str | None) -> list[str]:
        """Only the Hub knows what else a repository holds."""
        return []


def download_to_hub_cache(adapter_id: str, token: str | None, hub_cache: Path) -> Path:
    """For an operator who prepares an offline server, where every caller may use what is in the Hub cache."""
    where = HubId.parse(adapter_id)
    listing = FOR_MODELS.run(lambda: _list(where, token))

    def download(name: str) -> Path:
        # By the revision's name, so that the cache records where it points.
        return Path(
            huggingface_hub.hf_hub_download(
                where.repository,
                where.prefix + name,
                revision=where.revision,
                token=listing.token,
                cache_dir=hub_cache,
                tqdm_class=LoggedProgress,
            )
        )

    @_explained(where)
    def download_all() -> Path:
        names = select_adapter_files(
            adapter_id, listing.sizes, lambda name: read_chunks(download(name)), _subfolder_id
        )
        files = {name: download(name) for name in names}
        return next(file.parent for name, file in files.items() if "/" not in name)

    return FOR_MODELS.run(download_all)


def _subfolder_id(adapter_id: str, folder: str) -> str:
    path, at, revision = adapter_id.partition("@")
    return subfolder_id(path, folder) + at + revision


def _list(where: HubId, token: str | None) -> Listing:
    if token and VALID_TOKEN.fullmatch(token):
        with contextlib.suppress(_NotFoundError), _explained(where):
            return _list_as(where, token)
    # The Hub refuses a bad token even for a public repository, and clients send placeholder keys.
    try:
        with _explained(where):
            return _list_as(where, False)
    except SourceDownError as error:
        error.refused_token = True
        raise


def _list_as(where: HubId, token: str | bool) -> Listing:
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    try:
        info = huggingface_hub.model_info(
            where.repository, revision=where.revision, token=token, timeout=timeout, files_metadata=True
        )
    except (ValueError, TypeError, KeyError) as error:
        if isinstance(error, HUB_FAILURES):
            raise
        raise SourceDownError(where.text, "the Hub's answer was not a listing") from None
    files = {file.rfilename: file.size for file in info.siblings or ()}
    sizes = {
        name.removeprefix(where.prefix): size for name, size in files.items() if name.startswith(where.prefix)
    }
    if (
        info.gated and sizes
    ):  # Anyone may list a gated repository; only a file shows whether the gate is open.
        file = where.prefix + (CONFIG if CONFIG in sizes else max(sizes))
        url = huggingface_hub.hf_hub_url(where.repository, file, revision=info.sha)
        huggingface_hub.get_hf_file_metadata(url, token=token, timeout=timeout)
    if not sizes:
        raise _NotFoundError(where)
    return Listing(str(info.sha), sizes, token, not info.gated and (not token or info.private is False))


def _stream(where: HubId, url: str, token: str | bool) -> Iterator[bytes]:
    """Unlike hf_hub_download, this can be cut short, and hashed as it arrives."""
    with (
        _explained(where),
        huggingface_hub.get_session().stream(
            "GET",
            url,
            headers=build_hf_headers(token=token),
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            follow_redirects=True,
        ) as response,
    ):
        huggingface_hub.hf_raise_for_status(response)
        yield from response.iter_bytes()


class _NotFoundError(AdapterError):
    def __init__(self, where: HubId) -> None:
        super().__init__(
            f"Adapter {where.text!r} was not found on the Hub. If it is private or gated, send an api_token "
            "that may read it; if it is a folder on the server, set adapter_source to local."
        )


@contextlib.contextmanager
def _explained(where: HubId) -> Iterator[None]:
    try:
        yield
    except HUB_FAILURES as error:
        # A missing revision gets no message of its own, which would show that a gated repository exists.
        if is_denial(error) or isinstance(error, errors.BadRequestError):
            raise _NotFoundError(where) from None
        raise outage(where.text, error) from None
