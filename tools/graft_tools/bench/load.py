"""Sends the requests, and times their streams."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import httpx2

from graft_tools.bench.apis import Target
from graft_tools.bench.results import Failure, Results, Timing
from graft_tools.bench.workloads import Request

TIMEOUT_SECONDS = 600


def run_load(
    target: Target,
    requests: Sequence[Request],
    clients: int,
    api_key: str | None = None,
    on_done: Callable[[], None] = lambda: None,
) -> Results:
    """A request with a time of arrival waits for no client, so a slow server cannot slow the load."""

    async def run() -> Results:
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        # A connection for each request: a server may close an idle one just as it is reused.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx2.AsyncClient(headers=headers, limits=limits, timeout=TIMEOUT_SECONDS) as http:
            start = time.perf_counter()
            if refusal := await _check_adapters(http, target, requests):
                return Results(time.perf_counter() - start, [refusal] * len(requests))
            free_clients, start = asyncio.Semaphore(clients), time.perf_counter()

            async def send(request: Request) -> Timing | Failure:
                if request.arrival is None:
                    async with free_clients:
                        outcome = await _try_stream(http, target, request, time.perf_counter())
                else:
                    await asyncio.sleep(request.arrival)
                    outcome = await _try_stream(http, target, request, start + request.arrival)
                on_done()
                return outcome

            outcomes = await asyncio.gather(*map(send, requests))
            return Results(time.perf_counter() - start, outcomes)

    return asyncio.run(run())


async def _check_adapters(
    http: httpx2.AsyncClient, target: Target, requests: Sequence[Request]
) -> Failure | None:
    """llama.cpp answers with the base model for an adapter that it does not have."""
    asked = {int(each.adapter) for each in requests if each.adapter} if target.api == "llamacpp" else None
    if not asked:
        return None
    try:
        listed = (await http.get(f"{target.url.rstrip('/')}/lora-adapters")).raise_for_status().json()
        missing = asked - {each["id"] for each in listed}
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, KeyError, TypeError) as error:
        return Failure(f"The server did not list its adapters: {error}")
    return Failure(f"The server has no adapter {min(missing)}. Start it with --lora.") if missing else None


async def _try_stream(
    http: httpx2.AsyncClient, target: Target, request: Request, start: float
) -> Timing | Failure:
    try:
        return await _stream(http, target, request, start)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        return Failure(f"{type(error).__name__}: {error}")
    except (ValueError, KeyError, TypeError, AttributeError):
        return Failure(f"The reply is not of the {target.api} API. Choose another --api.")


async def _stream(
    http: httpx2.AsyncClient, target: Target, request: Request, start: float
) -> Timing | Failure:
    url, body = target.call(request)
    times, counts = [], None
    async with http.stream("POST", url, json=body) as response:
        if response.status_code != 200:
            text = (await response.aread()).decode(errors="replace")
            return Failure(f"Status {response.status_code}: {text[:300]}")
        async for line in response.aiter_lines():
            field, _, data = line.partition(":")
            if field != "data" or data.strip() == "[DONE]":
                continue
            fields = json.loads(data)
            if fields.get("error"):
                return Failure(str(fields["error"])[:300])
            event = target.read(fields)
            times += [time.perf_counter() - start] * event.has_token
            counts = event.counts or counts
    if not counts or counts[1] != request.new_tokens:
        return Failure(
            f"Asked for {request.new_tokens} tokens, and got {counts[1] if counts else 'no count'}."
        )
    # A server may hold back a token that is part of a character, and so send no event for it.
    times = times or [time.perf_counter() - start]
    max_itl = max((later - earlier for earlier, later in pairwise(times)), default=0)
    return Timing(*counts, times[0], times[-1], max_itl)
