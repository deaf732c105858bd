"""The errors that are the user's to fix."""


class LaunchError(Exception):
    """The server cannot start or go on. The message is for its operator, and names the way out."""


class RefusalError(Exception):
    """A model, adapter or flag cannot be served. The message gives the cause and the way out."""


def first_line(error: BaseException) -> str:
    """Shortens a library's error, which may run to paragraphs, for use in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
