"""What base models and adapters share in their use of the Hub."""

import os
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from graft_store.errors import SourceDownError
from graft_store.remote.retries import retry_after_seconds

# Everything that huggingface_hub raises when the Hub is unreachable, or refuses.
HUB_FAILURES = (
    httpx2.HTTPError,
    errors.OfflineModeIsEnabled,
    errors.LocalEntryNotFoundError,
    errors.FileMetadataError,
    errors.XetDownloadError,
)


def hub_cache_folder(chosen: Path | None) -> Path:
    return (chosen or Path(constants.HF_HUB_CACHE)).expanduser().absolute()


def server_token() -> str | None:
    for variable in ("HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        if token := os.environ.get(variable, "").strip():
            return token
    return huggingface_hub.get_token()


def is_repository_id(text: str) -> bool:
    try:
        validate_repo_id(text)
    except errors.HFValidationError:
        return False
    return True


def is_denial(error: Exception) -> bool:
    """Whether the Hub said that there is no such thing, or not for this token. It blurs the two itself."""
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404)


def describe_failure(error: Exception) -> str:
    """Never the error's own text, which can quote a header or a signed URL."""
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the Hub answered with status {error.response.status_code}"
    return f"the Hub could not be reached ({type(error).__name__})"


def outage(subject: str, error: Exception) -> SourceDownError:
    seconds = (
        retry_after_seconds(error.response.headers) if isinstance(error, errors.HfHubHTTPError) else None
    )
    return SourceDownError(subject, describe_failure(error), seconds)


def cached_snapshot(repository: str, file: str, revision: str | None, hub_cache: Path) -> Path | None:
    """The folder in the Hub cache for this revision, if it has the given top-level file."""
    path = huggingface_hub.try_to_load_from_cache(repository, file, hub_cache, revision)
    return Path(path).parent if isinstance(path, str) else None
