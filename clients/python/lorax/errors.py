"""What the client raises. As in lorax-client, each class derives directly from Exception."""

from collections.abc import Mapping
from typing import Any


class ValidationError(Exception):
    """The client or the server refused a request's values."""


class GenerationError(Exception):
    """The model or the adapter failed, or the adapter could not be loaded."""


class OverloadedError(Exception):
    """The server has all the requests that it will take; try again later."""


class IncompleteGenerationError(Exception):
    """The server ended a request without a result."""


class BadRequestError(Exception):
    """Status 400."""


class ShardNotReadyError(Exception):
    """Status 403 or 424."""


class NotFoundError(Exception):
    """Status 404."""


class UnprocessableEntityError(Exception):
    """Status 422."""


class RateLimitExceededError(Exception):
    """Status 429."""


class ShardTimeoutError(Exception):
    """Status 504."""


class NotSupportedError(Exception):
    """Never raised; it exists for code that catches it."""

    def __init__(self, model_id: str) -> None:
        super().__init__(model_id)


class UnknownError(Exception):
    """Any other failure. `code` is the HTTP status."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return f"Status {self.code}: {self.args[0]}"


_BY_ERROR_TYPE: dict[str, type[Exception]] = {
    "generation": GenerationError,
    "incomplete_generation": IncompleteGenerationError,
    "overloaded": OverloadedError,
    "validation": ValidationError,
}
_BY_STATUS: dict[int, type[Exception]] = {
    400: BadRequestError,
    403: ShardNotReadyError,
    404: NotFoundError,
    422: UnprocessableEntityError,
    424: ShardNotReadyError,
    429: RateLimitExceededError,
    504: ShardTimeoutError,
}


def parse_error(
    status_code: int, payload: Mapping[str, Any], headers: Mapping[str, str] | None = None
) -> Exception:
    """The exception for a failed reply. `headers` is accepted for lorax-client's callers, and not read."""
    error = payload.get("error", "")
    # The routes of OpenAI and vLLM nest it.
    message = str(error.get("message", error) if isinstance(error, dict) else error)
    kind = _BY_ERROR_TYPE.get(str(payload.get("error_type"))) or _BY_STATUS.get(status_code)
    return kind(message) if kind else UnknownError(message, status_code)
