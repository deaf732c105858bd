"""The output file, which is also the record of what has been done."""

import fcntl
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from graft_common.errors import RefusalError
from graft_tools.atomic_write import replace_text

FIRST_BYTES = b'{"id": "batch_req_'


class Results:
    def __init__(self, file: BinaryIO, done: set[str]) -> None:
        self._file = file
        self.done = done
        self.failures = 0

    def add(self, result: dict[str, Any]) -> None:
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()
        self.failures += result["error"] is not None


@contextmanager
def open_results(path: Path, line_ids: Collection[str]) -> Iterator[Results]:
    """Keeps an earlier run's answers. Its errors are dropped, so that those lines are tried again."""
    with _locked(path):
        answers = _answers(path, line_ids)
        replace_text(path, "".join(answers.values()))
        # The new file is another one, with a lock of its own.
        with _locked(path) as file:
            yield Results(file, set(answers))


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RefusalError(f"Another run is writing {path.name}. Wait for it to end.") from None
        yield file


def _answers(path: Path, line_ids: Collection[str]) -> dict[str, str]:
    foreign = RefusalError(
        f"{path.name} holds something other than these requests' results. Name a new file."
    )
    *whole, cut_short = path.read_bytes().split(b"\n")
    if not FIRST_BYTES.startswith(cut_short[: len(FIRST_BYTES)]):
        raise foreign
    answers = {}
    for line in whole:
        try:
            result = json.loads(line)
            if result["error"] is None:
                answers[result["id"]] = line.decode() + "\n"
        except (ValueError, KeyError, TypeError):
            raise foreign from None
    if any(line_id not in line_ids for line_id in answers):
        raise foreign
    return answers
