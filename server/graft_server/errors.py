"""The one error that is the user's to fix."""


class RefusalError(Exception):
    """A model, adapter or flag cannot be served. The message gives the cause and the way out."""


def first_line(error: BaseException) -> str:
    """Shortens a library's error, which may run to paragraphs, for use in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
