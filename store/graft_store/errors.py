"""Why an adapter or an image cannot be had."""


class ImageError(Exception):
    """The message is shown to the caller, and continues a sentence whose subject is the image."""


class AdapterError(Exception):
    """The message is shown to the caller who named the adapter."""


class UnavailableError(AdapterError):
    """Neither the caller nor the adapter is at fault."""

    def __init__(self, adapter_id: str, cause: str, retry_after: float | None = None) -> None:
        super().__init__(f"Adapter {adapter_id!r} could not be fetched, because {cause}: try again later.")
        self.cause = cause
        # The seconds that the source has asked for.
        self.retry_after = retry_after


class SourceDownError(UnavailableError):
    """The source said neither yes nor no, so trying again may help."""

    # It did say no to the token, and left open only whether the adapter is public.
    refused_token = False


class FilesChangedError(UnavailableError):
    """What was read may be a mixture of two versions."""

    def __init__(self, adapter_id: str) -> None:
        super().__init__(adapter_id, "it keeps changing while it is read")
