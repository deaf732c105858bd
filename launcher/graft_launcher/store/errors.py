"""Why an adapter cannot be had."""


class AdapterError(Exception):
    """The message is shown to the caller who named the adapter."""


class SourceDownError(AdapterError):
    """The source said neither yes nor no, so trying again may help."""

    def __init__(self, adapter_id: str, cause: str) -> None:
        super().__init__(f"Adapter {adapter_id!r} could not be fetched, because {cause}: try again later.")
        self.cause = cause


class FilesChangedError(AdapterError):
    """What was read may be a mixture of two versions."""

    def __init__(self, adapter_id: str) -> None:
        super().__init__(
            f"Adapter {adapter_id!r} keeps changing while it is read: try again once it is saved."
        )
