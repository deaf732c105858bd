"""Reads the server's event streams and metrics."""

import json
from concurrent.futures import ThreadPoolExecutor

from harness.server import wait_until


def events(response):
    """The data of each event, as it arrives. Any other line must be blank or a comment."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "text/event-stream"
    for line in response.iter_lines():
        if line and not line.startswith(b":"):
            assert line.startswith(b"data: ")
            data = line.removeprefix(b"data: ")
            yield "[DONE]" if data == b"[DONE]" else json.loads(data)


def stream(server, prompt, **parameters):
    return events(server.post("/generate_stream", {"inputs": prompt, "parameters": parameters}, stream=True))


def metric(server, series, **options):
    lines = server.get("/metrics", **options).text.splitlines()
    return next((float(line.split()[-1]) for line in lines if line.startswith(f"{series} ")), 0)


def in_one_batch(server, ask, requests):
    """A tiny model could end one request before the next arrives. The server needs --open-admin."""
    with ThreadPoolExecutor(len(requests)) as pool:
        server.post("/pause?mode=keep", {}).raise_for_status()
        replies = []
        try:
            for request in requests:
                replies.append(pool.submit(ask, request))
                wait_until(lambda: metric(server, "lorax_queue_length") == len(replies), "it is queued")
        finally:
            server.post("/resume", {}).raise_for_status()
        return [each.result() for each in replies]
