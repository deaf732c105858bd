"""The base model's files: the small ones first, and the weights only once the model is known to be served."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import huggingface_hub

from graft_common.errors import LaunchError
from graft_common.weight_files import SAFETENSORS, is_weight_file, weight_files
from graft_store.errors import SourceDownError
from graft_store.models.files import CONFIG, RemoteModel, require_config, require_weights
from graft_store.models.hub_failures import CACHED_TIMEOUT_SECONDS, cause_of, fetch_failure, passing_faults
from graft_store.models.name import ModelName
from graft_store.models.s3 import S3Model
from graft_store.remote.retries import FOR_MODELS
from graft_store.sources.hub_access import (
    HUB_FAILURES,
    cached_snapshot,
)
from graft_store.sources.progress import progress_for_operator

logger = logging.getLogger(__name__)


class ModelFiles(Protocol):
    id: str
    folder: Path
    commit: str | None
    pipeline_tag: str | None

    def fetch_weights(self) -> None: ...


def open_model(name: ModelName, hub_cache: Path, token: str | None, with_code: bool) -> ModelFiles:
    """Make everything but the weights present in the result's folder."""
    if name.is_gguf:
        # Other models need not wait for the `gguf` package and numpy.
        from graft_store.models.gguf.model import open_gguf

        return open_gguf(name, hub_cache, token)
    if name.source == "local":
        return PresentModel(name.id, Path(name.id).expanduser().absolute())
    if name.source == "s3":
        in_s3 = S3Model(name.id, hub_cache)
        in_s3.fetch_small_files(with_code, name.embedding_dim)
        return in_s3
    snapshot = cached_snapshot(name.id, CONFIG, name.revision, hub_cache)
    timeout = CACHED_TIMEOUT_SECONDS if snapshot else huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT

    def open_on_hub() -> HubModel:
        with passing_faults(name):
            info = huggingface_hub.model_info(name.id, revision=name.revision, token=token, timeout=timeout)
            on_hub = HubModel(name, info, hub_cache, token)
            on_hub.fetch_small_files(with_code, name.embedding_dim)
        return on_hub

    try:
        return open_on_hub() if snapshot and _has_weights(snapshot) else FOR_MODELS.run(open_on_hub)
    except (*HUB_FAILURES, SourceDownError) as error:
        if snapshot is None:
            raise fetch_failure(name, error) from None
        logger.warning("Using the cached copy of %s, because %s.", name.id, cause_of(error))
        return PresentModel(name.id, snapshot, commit=snapshot.name)


@dataclass
class PresentModel:
    """A folder that must do as it is: the user's own, or the cache's when the Hub is out of reach."""

    id: str
    folder: Path
    commit: str | None = None
    pipeline_tag: str | None = None

    def fetch_weights(self) -> None:
        names = [file.name for file in self.folder.iterdir() if file.is_file()]
        wanted = weight_files(names, self.folder)
        missing = [name for name in wanted or [SAFETENSORS] if name not in names]
        if missing and self.commit:
            raise LaunchError(
                f"The cached copy of {self.id} lacks {missing[0]}: start once with the Hub in reach."
            )
        require_weights(self.id, wanted, names)


class HubModel(RemoteModel):
    def __init__(
        self, name: ModelName, info: "huggingface_hub.ModelInfo", hub_cache: Path, token: str | None
    ) -> None:
        self._name = name
        self._hub_cache = hub_cache
        self._token = token
        files = [file.rfilename for file in info.siblings or ()]
        require_config(name.id, files)
        # Asking by the revision's name makes the cache record its commit, which an offline start needs.
        known = cached_snapshot(name.id, CONFIG, name.revision, hub_cache)
        folder = known if known and known.name == info.sha else self._download(CONFIG, name.revision).parent
        super().__init__(name.id, files, folder)
        self.pipeline_tag = info.pipeline_tag

    def _fetch(self, file: str) -> None:
        self._download(file, self.commit)

    def _fetch_weight_file(self, file: str) -> None:
        def attempt() -> None:
            with passing_faults(self._name):
                self._fetch(file)

        try:
            FOR_MODELS.run(attempt)
        except (*HUB_FAILURES, SourceDownError) as error:
            raise fetch_failure(self._name, error) from None

    def _download(self, file: str, revision: str | None) -> Path:
        return Path(
            huggingface_hub.hf_hub_download(
                self._name.id,
                file,
                revision=revision,
                cache_dir=self._hub_cache,
                token=self._token,
                tqdm_class=progress_for_operator(),
            )
        )


def _has_weights(snapshot: Path) -> bool:
    return any(is_weight_file(file.name) for file in snapshot.iterdir())
