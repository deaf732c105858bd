"""Sends a batch's lines, and tells a line's own failure from the server's."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

import httpx2

from graft_common.errors import RefusalError
from graft_tools.batch.lines import Line

# Of a request that the server could not take, a second or its Retry-After apart.
MOST_ATTEMPTS = 30


async def send_all(
    url: str,
    api_key: str | None,
    lines: Iterable[Line],
    concurrency: int,
    on_result: Callable[[dict[str, Any]], None],
) -> None:
    headers = {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {api_key}"} if api_key else {}
    )
    # A connection for each request: a server may close an idle one just as it is reused.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    timeout, remaining = httpx2.Timeout(None, connect=10), iter(lines)
    # OpenAI's clients end a server's address with it, and each line's url has it already.
    url = url.rstrip("/").removesuffix("/v1")
    async with httpx2.AsyncClient(base_url=url, headers=headers, limits=limits, timeout=timeout) as http:

        async def work() -> None:
            for line in remaining:
                on_result(
                    line.result(None, ("invalid_line", line.fault)) if line.fault else await _send(http, line)
                )

        try:
            await http.get("/health")
        except httpx2.HTTPError as error:
            raise RefusalError(f"No server answers at {url} ({error}). Set --url or --model-id.") from None
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(concurrency):
                    workers.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


async def _send(http: httpx2.AsyncClient, line: Line) -> dict[str, Any]:
    attempts = 0
    while True:
        try:
            response = await http.post(line.url, content=line.body)
        except httpx2.TransportError as error:
            if (attempts := attempts + 1) == MOST_ATTEMPTS:
                raise RefusalError(f"The server is gone ({type(error).__name__}).") from None
            await asyncio.sleep(1)
            continue
        if response.status_code == httpx2.codes.UNAUTHORIZED:
            raise RefusalError("The server does not take the key. Set API_KEY or --api-key.")
        # A limit is only a matter of waiting.
        attempts += response.status_code != httpx2.codes.TOO_MANY_REQUESTS
        result = _result(line, response)
        is_aborted = result["error"] and result["error"]["code"] == "aborted"
        wait = response.headers.get("Retry-After", "0" if is_aborted else "")
        if not result["error"] or not wait.isdecimal() or attempts >= MOST_ATTEMPTS:
            return result
        await asyncio.sleep(int(wait))


def _result(line: Line, response: httpx2.Response) -> dict[str, Any]:
    try:
        body = response.json()
    except ValueError:
        body = {"error": f"The reply is not JSON: {response.text[:200]}"}
    reply = {
        "status_code": response.status_code,
        "request_id": response.headers.get("x-request-id"),
        "body": body,
    }
    match body:
        case {"choices": list(choices)} if any(each.get("finish_reason") == "abort" for each in choices):
            return line.result(reply, ("aborted", "A pause of the server cut the answer short."))
        case {"error": {"message": str(message)} as details}:
            return line.result(reply, (details.get("code") or details.get("type", "error"), message))
        case {"error": str(message)}:
            return line.result(reply, (body.get("error_type", "error"), message))
    return line.result(reply, None if response.is_success else ("error", response.reason_phrase))
