"""The Python processes' log lines, as text or JSON."""

import contextlib
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from datetime import UTC, datetime

from rich.console import Console
from rich.text import Text

from graft_common.errors import LaunchError
from graft_common.log_stream import LossyStream

LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
}
OWN_LOGGERS = ("graft_common", "graft_launcher", "graft_server", "graft_store", "graft_tools")
PREFIXES = {logging.WARNING: ("notice: ", "yellow"), logging.ERROR: ("error: ", "bold red")}
CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class ConsoleHandler(logging.Handler):
    def __init__(self, json_output: bool, level: int = logging.NOTSET) -> None:
        super().__init__(level)
        self._json_output = json_output
        self._console = Console(stderr=True, soft_wrap=True)

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record)
        if self._json_output:
            # The router's name for the level.
            level = "WARN" if record.levelno == logging.WARNING else record.levelname
            _write(_json_line(level, record.name, message))
            return
        # Indented, so that text which a message quotes cannot pass for a line of its own.
        lines = printable(message).replace("\n", "\n  ")
        self._console.print(Text.assemble(PREFIXES.get(record.levelno, ""), lines))


def printable(text: str) -> str:
    """With control characters spelled out, so that users' text cannot command a terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def configure_logging(json_output: bool) -> None:
    # LOG_LEVEL may be a filter in the router's syntax, such as "warn,graft_router=debug".
    directives = os.environ.get("LOG_LEVEL", "").lower().split(",")
    set_level(next((LEVELS[name] for name in directives if name in LEVELS), logging.INFO))
    handler = ConsoleHandler(json_output)
    for name in (*OWN_LOGGERS, "huggingface_hub", "py.warnings"):
        logging.getLogger(name).handlers = [handler]
    logging.captureWarnings(True)
    logging.lastResort = ConsoleHandler(json_output, logging.WARNING)
    if json_output:
        sys.excepthook = lambda *crash: logging.getLogger("graft_launcher").error("Crashed.", exc_info=crash)


def set_level(level: int) -> None:
    for name in OWN_LOGGERS:
        logging.getLogger(name).setLevel(level)


def relay(descriptor: int, source: str, json_output: bool) -> None:
    """Pass a child's log on. Native libraries and dying interpreters write plain text, which JSON wraps."""
    with os.fdopen(descriptor, errors="replace") as lines:
        for line in filter(None, map(str.rstrip, lines)):
            # If the log cannot be written, the child must still be able to write its own.
            with contextlib.suppress(OSError):
                _write(_json_line("WARN", source, line) if json_output and not _is_json_line(line) else line)


@contextlib.contextmanager
def exit_on_failure() -> Iterator[None]:
    """Turn the failures that an operator can mend into a log line and status 1."""
    try:
        yield
    except (LaunchError, OSError) as error:
        logging.getLogger("graft_launcher").error("%s", error)
        sys.exit(1)


def announce(message: str, json_output: bool) -> None:
    """Write to stdout, whatever the log level, so that a script can wait for the line."""
    line = _json_line("INFO", "graft_launcher", message) if json_output else message
    if isinstance(sys.stderr, LossyStream):  # Whoever sees the line may look for those before it.
        sys.stderr.drain()
    print(line + "\n", end="", flush=True)


def _write(line: str) -> None:
    # In one piece, since other threads and processes write there too.
    sys.stderr.write(line + "\n")
    sys.stderr.flush()


def _is_json_line(line: str) -> bool:
    try:
        return line.startswith('{"timestamp"') and "message" in json.loads(line)
    except (ValueError, RecursionError):
        return False


def _json_line(level: str, target: str, message: str) -> str:
    timestamp = datetime.now(UTC).isoformat()
    return json.dumps({"timestamp": timestamp, "level": level, "target": target, "message": message})
