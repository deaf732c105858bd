"""Requests to JSON and bytes to replies, for both clients. No I/O."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from lorax.errors import parse_error
from lorax.types import Parameters, Request, StreamResponse

OK = 200
MAX_QUOTED_BYTES = 500


def generation_request(arguments: Mapping[str, Any], stream: bool) -> dict[str, Any]:
    """`arguments` are the `locals()` of a generate call, whose keywords are named as the parameters are."""
    values = {name: value for name, value in arguments.items() if name in Parameters.model_fields}
    parameters = Parameters(stop=arguments["stop_sequences"] or [], **values)
    return Request(inputs=arguments["prompt"], parameters=parameters, stream=stream).model_dump(by_alias=True)


def read_reply(status: int, body: bytes) -> Any:
    """The JSON of a successful reply. Raises for any other, a proxy's page of HTML included."""
    try:
        payload = json.loads(body)
    except ValueError:
        payload = None
    if isinstance(payload, dict) and "error" in payload:
        raise parse_error(status, payload)
    if status != OK or payload is None:
        raise parse_error(status, {"error": body[:MAX_QUOTED_BYTES].decode(errors="replace")})
    return payload


class EventReader:
    """Reads server-sent events from chunks that may end anywhere, even inside a character."""

    def __init__(self) -> None:
        self._partial_line = b""

    def feed(self, chunk: bytes) -> Iterator[StreamResponse]:
        *lines, self._partial_line = (self._partial_line + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield StreamResponse.model_validate(read_reply(OK, line.removeprefix(b"data:")))
