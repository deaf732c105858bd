"""A GGUF model on disk or on the Hub."""

import logging
import struct
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import IO

import huggingface_hub

from graft_common.errors import LaunchError, RefusalError
from graft_common.gguf.header import ROPE_FACTORS, Header, read_file_header, read_header
from graft_store.errors import SourceDownError
from graft_store.models.gguf.file_names import all_parts, choose_parts
from graft_store.models.gguf.folder import GgufFolder
from graft_store.models.gguf.remote_file import open_remote
from graft_store.models.hub_failures import CACHED_TIMEOUT_SECONDS, cause_of, fetch_failure, passing_faults
from graft_store.models.name import ModelName
from graft_store.remote.retries import FOR_MODELS
from graft_store.sources.hub_access import HUB_FAILURES
from graft_store.sources.progress import progress_for_operator

logger = logging.getLogger(__name__)


class GgufModel:
    """Its parts are on disk."""

    def __init__(self, model_id: str, parts: list[Path], cache: Path, commit: str | None = None) -> None:
        self.id = model_id
        self.commit = commit
        self.pipeline_tag: str | None = None
        self._parts = parts
        try:
            headers = {part: self._header(part) for part in parts}
            self._folder = GgufFolder(headers, self._rope_factors(headers), cache)
        except RefusalError as error:
            raise LaunchError(str(error)) from None
        self.folder = self._folder.path

    def fetch_weights(self) -> None:
        pass

    def _header(self, part: Path) -> Header:
        return read_file_header(part)

    def _open(self, part: Path, offset: int) -> AbstractContextManager[IO[bytes]]:
        opened = part.open("rb")
        opened.seek(offset)
        return opened

    def _rope_factors(self, headers: dict[Path, Header]) -> tuple[float, ...]:
        for part, header in headers.items():
            if tensor := header.tensors.get(ROPE_FACTORS):
                with self._open(part, tensor.offset) as opened:
                    data = opened.read(tensor.nbytes)
                if tensor.type != "F32" or len(data) < tensor.nbytes:
                    raise RefusalError(f"{ROPE_FACTORS} in {part.name} is damaged. Download the file again.")
                return struct.unpack(f"<{len(data) // 4}f", data)
        return ()


class HubGgufModel(GgufModel):
    """Until its weights are wanted, only the start of each part is read."""

    def __init__(
        self, name: ModelName, info: "huggingface_hub.ModelInfo", cache: Path, token: str | None
    ) -> None:
        self._name, self._cache, self._token = name, cache, token
        self._snapshot = _repository_folder(name, cache) / "snapshots" / str(info.sha)
        files = choose_parts(name.id, str(name.quant), [file.rfilename for file in info.siblings or ()])
        super().__init__(
            f"{name.id}:{name.quant}", [self._snapshot / file for file in files], cache, info.sha
        )
        self.pipeline_tag = info.pipeline_tag

    def fetch_weights(self) -> None:
        for number, part in enumerate(self._parts, start=1):
            if not part.exists():
                logger.info("Downloading %s (%d of %d)", part.name, number, len(self._parts))
            elif _cached_snapshot(self._name, self._cache) == self._snapshot:
                continue
            try:
                FOR_MODELS.run(partial(self._download, part))
            except (*HUB_FAILURES, SourceDownError) as error:
                raise fetch_failure(self._name, error) from None

    def _download(self, part: Path) -> None:
        # Asking by the revision's name makes the cache record its commit, which an offline start needs.
        with passing_faults(self._name):
            huggingface_hub.hf_hub_download(
                self._name.id,
                self._file_name(part),
                revision=self._name.revision,
                cache_dir=self._cache,
                token=self._token,
                tqdm_class=progress_for_operator(),
            )
        if not part.exists():
            raise LaunchError(f"{self._name.id} changed while it was fetched: start again.")

    def _header(self, part: Path) -> Header:
        if part.exists():
            return super()._header(part)
        with self._open(part, 0) as opened:
            return read_header(opened.read, part.name)

    def _open(self, part: Path, offset: int) -> AbstractContextManager[IO[bytes]]:
        if part.exists():
            return super()._open(part, offset)
        url = huggingface_hub.hf_hub_url(self._name.id, self._file_name(part), revision=self.commit)
        return open_remote(url, self._token, offset)

    def _file_name(self, part: Path) -> str:
        return part.relative_to(self._snapshot).as_posix()


def open_gguf(name: ModelName, cache: Path, token: str | None) -> GgufModel:
    if name.source == "local":
        file = Path(name.id).expanduser().absolute()
        return GgufModel(name.id, [file.with_name(part) for part in all_parts(file.name)], cache)
    snapshot = _cached_snapshot(name, cache)
    cached = _cached_parts(name, snapshot)
    timeout = CACHED_TIMEOUT_SECONDS if cached else huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT

    def open_on_hub() -> GgufModel:
        with passing_faults(name):
            info = huggingface_hub.model_info(name.id, revision=name.revision, token=token, timeout=timeout)
            return HubGgufModel(name, info, cache, token)

    try:
        return open_on_hub() if cached else FOR_MODELS.run(open_on_hub)
    except (*HUB_FAILURES, SourceDownError) as error:
        if not cached:
            raise fetch_failure(name, error) from None
        logger.warning("Using the cached copy of %s, because %s.", name.id, cause_of(error))
        return GgufModel(f"{name.id}:{name.quant}", cached, cache, snapshot.name)


def _repository_folder(name: ModelName, cache: Path) -> Path:
    return cache / f"models--{name.id.replace('/', '--')}"


def _cached_snapshot(name: ModelName, cache: Path) -> Path:
    """Where the cache has the revision, if it does."""
    folder, revision = _repository_folder(name, cache), name.revision or "main"
    reference = folder / "refs" / revision
    return folder / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)


def _cached_parts(name: ModelName, snapshot: Path) -> list[Path]:
    names = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*")]
    try:
        return [snapshot / part for part in choose_parts(name.id, str(name.quant), names)]
    except LaunchError:
        return []
