"""What a failure of the Hub means for a base model."""

import contextlib
from collections.abc import Iterator

import huggingface_hub
from huggingface_hub import errors

from graft_common.errors import LaunchError
from graft_store.errors import SourceDownError
from graft_store.models.name import ModelName
from graft_store.sources.hub_access import HUB_FAILURES, describe_failure, is_denial, outage

# With a copy in the cache, a Hub that does not answer is not worth a long wait.
CACHED_TIMEOUT_SECONDS = 3


@contextlib.contextmanager
def passing_faults(name: ModelName) -> Iterator[None]:
    """Turns the failures that another attempt may mend into SourceDownError."""
    try:
        yield
    except HUB_FAILURES as error:
        if is_denial(error) or huggingface_hub.constants.is_offline_mode():
            raise
        raise outage(name.id, error) from None


def cause_of(error: Exception) -> str:
    return error.cause if isinstance(error, SourceDownError) else describe_failure(error)


def fetch_failure(name: ModelName, error: Exception) -> LaunchError:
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
        f"{name.id} is not in the cache and {cause_of(error)}: "
        "start once with the Hub in reach, or give --model-id a folder."
    )
