"""OpenAI's batch format: the lines that go in, and those that come out."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graft_common.errors import RefusalError
from graft_common.files import read_text

ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/responses",
    "/v1/messages",
    "/v1/rerank",
    "/rerank",
    "/score",
    "/classify",
    "/pooling",
)


@dataclass(frozen=True)
class Line:
    # From its text and not its place, so that a result still finds it after an edit of other lines.
    id: str
    number: int
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    fault: str | None = None

    def result(self, response: dict[str, Any] | None, error: tuple[str, str] | None) -> dict[str, Any]:
        details = error and {"code": error[0], "message": error[1], "line": self.number}
        return {"id": self.id, "custom_id": self.custom_id, "response": response, "error": details}


def read_lines(file: Path) -> list[Line]:
    lines, seen = [], Counter[str]()
    first_numbers: dict[str, int] = {}
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    for number, text in enumerate(map(str.strip, read_text(file).split("\n")), 1):
        if text:
            seen[text] += 1
            line_id = f"batch_req_{hashlib.sha256(f'{seen[text]} {text}'.encode()).hexdigest()[:24]}"
            lines.append(_read_line(line_id, number, text, first_numbers))
    if not any(line.custom_id for line in lines):
        raise RefusalError(
            f"{file.name} has no request. Each line must be a JSON object with a custom_id, a url and a body."
        )
    return lines


def _read_line(line_id: str, number: int, text: str, first_numbers: dict[str, int]) -> Line:
    try:
        # Files that were joined may each have brought a byte-order mark, which this skips.
        fields = json.loads(text.encode())
    except (ValueError, RecursionError) as error:
        return Line(line_id, number, None, fault=f"The line is not JSON: {getattr(error, 'msg', error)}.")
    custom_id = fields.get("custom_id") if isinstance(fields, dict) else None
    if not isinstance(custom_id, str) or not custom_id:
        return Line(line_id, number, None, fault="The line must be an object with a string in custom_id.")
    body = fields.get("body")
    if (first := first_numbers.setdefault(custom_id, number)) != number:
        fault = f"Line {first} has the same custom_id. Give each line its own."
    elif fields.get("method", "POST") != "POST":
        fault = "The method must be POST."
    elif fields.get("url") not in ROUTES:
        fault = f"The url must be one of {', '.join(ROUTES)}."
    elif not isinstance(body, dict):
        fault = "The body must be an object."
    elif body.get("stream"):
        fault = "A batch cannot stream. Leave `stream` out."
    else:
        return Line(line_id, number, custom_id, fields["url"], json.dumps(body).encode())
    return Line(line_id, number, custom_id, fault=fault)
