"""Adapters on the Hugging Face Hub.

Downloads go to the store's own cache and never to the Hub cache, where any caller could name them as local.
"""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from cachetools import TTLCache

from graft_launcher.store.adapter_files import CONFIG, AdapterError, select_adapter_files
from graft_launcher.store.cache import AdapterCache, CachedAdapter
from graft_launcher.store.hub_access import (
    HUB_FAILURES,
    cached_snapshot,
    describe_failure,
    is_denial,
    is_repository_id,
)
from graft_launcher.store.local import LocalSource
from graft_launcher.store.progress import LoggedProgress
from graft_launcher.store.shared_work import SharedWork

REMEMBERED_GRANTS = 16384
VALID_TOKEN = re.compile(r"[!-~]+")


@dataclass(frozen=True)
class HubVersion:
    """A commit of a repository that a caller may read."""

    repository: str
    commit: str
    files: frozenset[str]
    needs_token: bool

    @property
    def origin(self) -> str:
        return f"hub:{self.repository}@{self.commit}"


class HubSource:
    def __init__(
        self,
        cache: AdapterCache,
        local: LocalSource,
        hub_cache: Path,
        recheck_seconds: float,
        shared_token: str | None,
    ) -> None:
        self._cache = cache
        self._local = local
        self._hub_cache = hub_cache
        self._shared_token = shared_token
        self._grants: TTLCache[tuple[str, bytes], CachedAdapter] = TTLCache(
            REMEMBERED_GRANTS, recheck_seconds
        )
        # Apart, so that slow downloads cannot hold up the checks for adapters that are already here.
        self._checks: SharedWork[HubVersion] = SharedWork(threads=32)
        self._downloads: SharedWork[CachedAdapter] = SharedWork(threads=32)

    async def fetch(self, adapter_id: str, token: str | None) -> CachedAdapter:
        token = token or self._shared_token
        grant = (adapter_id, hashlib.sha256((token or "").encode()).digest())
        adapter = self._grants.get(grant)
        if adapter and adapter.folder.is_dir():
            return adapter
        if huggingface_hub.constants.is_offline_mode():
            return await self._local.fetch(str(self._offline_folder(adapter_id)), None)
        version = await self._checks.run(grant, lambda: _check_access(adapter_id, token))
        adapter = self._cache.find_origin(version.origin) or await self._downloads.run(
            version.origin, lambda: self._download(version, token)
        )
        self._grants[grant] = adapter
        return adapter

    def _offline_folder(self, adapter_id: str) -> Path:
        _check_id(adapter_id)
        folder = cached_snapshot(adapter_id, CONFIG, None, self._hub_cache)
        if folder is None:
            raise AdapterError(
                f"Adapter {adapter_id!r} is not in the Hub cache, and HF_HUB_OFFLINE is set: "
                "fetch it beforehand with graft-server download-weights --adapter-id."
            )
        return folder

    def _download(self, version: HubVersion, token: str | None) -> CachedAdapter:
        with self._cache.workspace() as workspace, _explained(version.repository):

            def get_file(name: str) -> Path:
                present = cached_snapshot(version.repository, CONFIG, version.commit, self._hub_cache)
                if present and (present / name).is_file():
                    return present / name
                return _download_file(version, name, version.commit, token, workspace)

            names = select_adapter_files(version.repository, version.files, get_file)
            adapter = self._cache.add({name: get_file(name) for name in names})
        self._cache.record_origin(version.origin, adapter)
        return adapter


def download_to_hub_cache(adapter_id: str, token: str | None, hub_cache: Path) -> Path:
    """For an operator who prepares an offline server, where every caller may use what is in the Hub cache."""
    version = _check_access(adapter_id, token)

    def get_file(name: str) -> Path:
        # By the branch's name, so that the cache records where the branch points.
        return _download_file(version, name, "main", token, hub_cache)

    with _explained(adapter_id):
        files = {name: get_file(name) for name in select_adapter_files(adapter_id, version.files, get_file)}
    return files[CONFIG].parent


def _download_file(version: HubVersion, name: str, revision: str, token: str | None, folder: Path) -> Path:
    credentials = token if token and version.needs_token else False
    return Path(
        huggingface_hub.hf_hub_download(
            version.repository,
            name,
            revision=revision,
            token=credentials,
            cache_dir=folder,
            tqdm_class=LoggedProgress,
        )
    )


def _check_id(adapter_id: str) -> None:
    if not is_repository_id(adapter_id):
        raise AdapterError(
            f"Adapter {adapter_id!r} is not a Hub id such as 'org/name'. "
            "If it is a folder on the server, set adapter_source to local."
        )


def _check_access(adapter_id: str, token: str | None) -> HubVersion:
    _check_id(adapter_id)
    with _explained(adapter_id):
        if token and VALID_TOKEN.fullmatch(token):
            try:
                return _read_version(adapter_id, token)
            except HUB_FAILURES as error:
                # The Hub refuses a bad token even for a public repository, and clients send placeholder keys.
                if not is_denial(error):
                    raise
        return _read_version(adapter_id, None)


def _read_version(repository: str, token: str | None) -> HubVersion:
    # False, since None would let the library send the token of whoever runs the server.
    credentials = token or False
    timeout = huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
    info = huggingface_hub.model_info(repository, token=credentials, timeout=timeout)
    if info.gated:  # Anyone may list a gated repository; only a file shows whether the gate is open.
        url = huggingface_hub.hf_hub_url(repository, CONFIG, revision=info.sha)
        huggingface_hub.get_hf_file_metadata(url, token=credentials, timeout=timeout)
    files = frozenset(file.rfilename for file in info.siblings or ())
    return HubVersion(repository, str(info.sha), files, needs_token=token is not None)


@contextlib.contextmanager
def _explained(adapter_id: str) -> Iterator[None]:
    try:
        yield
    except HUB_FAILURES as error:
        if is_denial(error):
            raise AdapterError(
                f"Adapter {adapter_id!r} was not found on the Hub. If it is private or gated, "
                "send an api_token "
                "that may read it; if it is a folder on the server, set adapter_source to local."
            ) from None
        raise AdapterError(
            f"Adapter {adapter_id!r} could not be fetched, because {describe_failure(error)}: "
            "try again later."
        ) from None
