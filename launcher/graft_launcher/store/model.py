"""The base model's files: the small ones first, and the weights only once the model is known to be served."""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import huggingface_hub
from huggingface_hub import errors

from graft_launcher.errors import LaunchError
from graft_launcher.store import adapter_files
from graft_launcher.store.hub_access import (
    HUB_FAILURES,
    cached_snapshot,
    describe_failure,
    is_denial,
    is_repository_id,
)
from graft_launcher.store.progress import progress_for_operator
from graft_launcher.store.weight_files import INDEXES, SAFETENSORS, weight_files

logger = logging.getLogger(__name__)

CONFIG = "config.json"
MODULES = "modules.json"
SETTINGS_FILES = (
    CONFIG,
    *INDEXES.values(),
    MODULES,
    "generation_config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
# With a copy in the cache, a Hub that does not answer is not worth a long wait.
CACHED_TIMEOUT_SECONDS = 3


@dataclass(frozen=True)
class ModelName:
    id: str
    revision: str | None
    is_folder: bool

    @classmethod
    def parse(cls, model_id: str, revision: str | None, source: str) -> Self:
        folder = Path(model_id).expanduser()
        if model_id and folder.is_dir():
            if not (folder / CONFIG).is_file():
                raise _no_config(model_id, [file.name for file in folder.iterdir()])
            if revision:
                logger.warning("--revision has no effect on a folder.")
            return cls(model_id, None, is_folder=True)
        repository, _, inline_revision = model_id.partition("@")
        if source == "local":
            raise LaunchError(f"--model-id {model_id!r} is not a folder, as --source local requires.")
        if not is_repository_id(repository):
            raise LaunchError(
                f"--model-id {model_id!r} is neither a folder that exists nor a Hub id such as org/name."
            )
        if inline_revision and revision:
            raise LaunchError(
                f"--model-id {model_id} names a revision, and so does --revision {revision}: drop one."
            )
        return cls(repository, inline_revision or revision, is_folder=False)


class ModelFiles(Protocol):
    id: str
    folder: Path
    commit: str | None
    pipeline_tag: str | None

    def fetch_weights(self) -> None: ...


def open_model(name: ModelName, hub_cache: Path, token: str | None, with_code: bool) -> ModelFiles:
    """Make everything but the weights present in the result's folder."""
    if name.is_folder:
        return PresentModel(name.id, Path(name.id).expanduser().absolute())
    snapshot = cached_snapshot(name.id, CONFIG, name.revision, hub_cache)
    timeout = CACHED_TIMEOUT_SECONDS if snapshot else huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
    try:
        info = huggingface_hub.model_info(name.id, revision=name.revision, token=token, timeout=timeout)
        return HubModel(name, info, hub_cache, token, with_code)
    except HUB_FAILURES as error:
        if snapshot is None:
            raise _fetch_failure(name, error) from None
        logger.warning("Using the cached copy of %s, because %s.", name.id, describe_failure(error))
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
        if not wanted:
            raise _no_weights(self.id)
        if missing:
            raise LaunchError(
                f"{self.id} lacks {missing[0]}, which its index of weights lists: copy the model again."
            )


class HubModel:
    def __init__(
        self,
        name: ModelName,
        info: "huggingface_hub.ModelInfo",
        hub_cache: Path,
        token: str | None,
        with_code: bool,
    ) -> None:
        self._name = name
        self._hub_cache = hub_cache
        self._token = token
        self._files = [file.rfilename for file in info.siblings or ()]
        self.id = name.id
        self.pipeline_tag = info.pipeline_tag
        if CONFIG not in self._files:
            raise _no_config(name.id, self._files)
        # Asking by the revision's name makes the cache record its commit, which an offline start needs.
        known = cached_snapshot(name.id, CONFIG, name.revision, hub_cache)
        self.folder = (
            known if known and known.name == info.sha else self._download(CONFIG, name.revision).parent
        )
        self.commit: str | None = self.folder.name
        for file in self._files:
            is_code = with_code and file.endswith(".py") and "/" not in file
            if file in SETTINGS_FILES or adapter_files.is_tokenizer_file(file) or is_code:
                self._download(file, self.commit)
        for file in self._module_files():
            self._download(file, self.commit)

    def fetch_weights(self) -> None:
        files = weight_files(self._files, self.folder)
        if not files:
            raise _no_weights(self.id)
        for number, file in enumerate(files, start=1):
            if not (self.folder / file).exists():
                logger.info("Downloading %s (%d of %d)", file, number, len(files))
                try:
                    self._download(file, self.commit)
                except HUB_FAILURES as error:
                    raise _fetch_failure(self._name, error) from None

    def _module_files(self) -> list[str]:
        """The pooling and dense layers of a sentence-transformers model."""
        if MODULES not in self._files:
            return []
        try:
            folders = {module["path"] for module in json.loads((self.folder / MODULES).read_bytes())} - {""}
        except (ValueError, TypeError, KeyError):
            raise LaunchError(
                f"The {MODULES} of {self.id} is not a list of modules: try another --revision."
            ) from None
        return [file for file in self._files if file.rpartition("/")[0] in folders]

    def _download(self, file: str, revision: str | None) -> Path:
        return Path(
            huggingface_hub.hf_hub_download(
                self.id,
                file,
                revision=revision,
                cache_dir=self._hub_cache,
                token=self._token,
                tqdm_class=progress_for_operator(),
            )
        )


def _no_config(model_id: str, names: Collection[str]) -> LaunchError:
    if adapter_files.CONFIG in names:
        return LaunchError(
            f"{model_id} is an adapter: give its base model to --model-id, and it to --adapter-id."
        )
    return LaunchError(f"{model_id} has no {CONFIG}: --model-id takes a model in the format of transformers.")


def _no_weights(model_id: str) -> LaunchError:
    return LaunchError(
        f"{model_id} has no weights in safetensors or pytorch_model.bin files, as transformers saves them."
    )


def _fetch_failure(name: ModelName, error: Exception) -> LaunchError:
    if isinstance(error, errors.RevisionNotFoundError):
        return LaunchError(
            f"{name.id} has no revision {name.revision!r}: name one of its branches, tags or commits."
        )
    if isinstance(error, errors.GatedRepoError):
        return LaunchError(
            f"{name.id} is gated: accept its terms on the Hub, and set HF_TOKEN to that account's token."
        )
    if is_denial(error):
        return LaunchError(
            f"Model {name.id!r} is not a folder and was not found on the Hub: check --model-id, "
            "or set HF_TOKEN if it is private."
        )
    return LaunchError(
        f"{name.id} is not in the cache and {describe_failure(error)}: "
        "start once with the Hub in reach, or give --model-id a folder."
    )
