"""What --model-id names."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from graft_common.errors import LaunchError
from graft_store.models.files import require_config
from graft_store.models.gguf.file_names import is_gguf_name
from graft_store.sources.hub_access import is_repository_id

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelName:
    id: str
    revision: str | None
    source: Literal["local", "hub", "s3"]
    # Which GGUF file of a repository on the Hub: what follows the colon in org/repo:Q4_K_M.
    quant: str | None = None
    is_gguf: bool = False
    # Which of an embedder's output layers is wanted, in place of those that its modules.json lists.
    embedding_dim: int | None = None

    @classmethod
    def parse(cls, model_id: str, revision: str | None, source: str) -> Self:
        folder = Path(model_id).expanduser()
        if model_id and folder.is_dir():
            require_config(model_id, [file.name for file in folder.iterdir()])
            if revision:
                logger.warning("--revision has no effect on a folder.")
            return cls(model_id, None, "local")
        if folder.is_file():
            if revision:
                logger.warning("--revision has no effect on a file.")
            return cls(model_id, None, "local", is_gguf=True)
        if source == "s3" or model_id.startswith("s3://"):
            if is_gguf_name(model_id):
                raise LaunchError(
                    f"A GGUF file is not read from S3: copy {model_id} here, and give its path."
                )
            if revision:
                logger.warning("--revision has no effect on a model in S3.")
            return cls(model_id, None, "s3")
        repository, _, inline_revision = model_id.partition("@")
        repository, _, quant = repository.partition(":")
        if is_gguf_name(repository) and not quant:
            raise LaunchError(
                f"--model-id {model_id!r} is no file that exists. For the Hub, write org/repo:Q4_K_M."
            )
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
        return cls(repository, inline_revision or revision, "hub", quant or None, is_gguf=bool(quant))
