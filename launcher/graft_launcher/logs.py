"""The launcher's and the store's log lines, as text or JSON."""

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

from graft_launcher.errors import LaunchError

LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
}
PREFIXES = {logging.WARNING: ("notice: ", "yellow"), logging.ERROR: ("error: ", "bold red")}
CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


class ConsoleHandler(logging.Handler):
    def __init__(self, json_output: bool) -> None:
        super().__init__()
        self._json_output = json_output
        self._console = Console(stderr=True, soft_wrap=True)

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record)
        if self._json_output:
            print(_json_line(record.levelname, record.name, message), file=sys.stderr, flush=True)
            return
        self._console.print(Text.assemble(PREFIXES.get(record.levelno, ""), printable(message)))


def printable(text: str) -> str:
    """With control characters spelled out, so that users' text cannot command a terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def configure_logging(json_output: bool) -> None:
    # LOG_LEVEL may be a filter in the router's syntax, such as "warn,graft_router=debug".
    directives = os.environ.get("LOG_LEVEL", "").lower().split(",")
    logger = logging.getLogger("graft_launcher")
    logger.setLevel(next((LEVELS[name] for name in directives if name in LEVELS), logging.INFO))
    logger.handlers = [ConsoleHandler(json_output)]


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
    print(_json_line("INFO", "graft_launcher", message) if json_output else message, flush=True)


def _json_line(level: str, target: str, message: str) -> str:
    timestamp = datetime.now(UTC).isoformat()
    return json.dumps({"timestamp": timestamp, "level": level, "target": target, "message": message})
