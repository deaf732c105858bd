"""Both clients against a scripted HTTP server. integration-tests/api/test_clients.py uses the real one."""

import asyncio
import inspect
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests

from lorax import AsyncClient, Client, MergedAdapters, errors
from lorax._wire import EventReader

TOKEN = {"id": 1, "text": "é\u2028", "logprob": -0.5, "special": False}
MERGE = {"ids": ["a"], "weights": [1], "density": 0.5}
HANG_UP = (None, None)


def event(payload):
    return f"data: {json.dumps(payload, ensure_ascii=False)}\n\n"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append((self.path, self.headers, body))
        status, reply = self.server.replies.pop(0)
        if status:
            self.send_response(status)
            self.end_headers()
            self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.replies, server.url = [], [], f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=[Client, AsyncClient])
def call(request, server):
    """Calls a method of either client, and returns its result or the list of what it yields."""
    client = request.param(server.url, headers={"X-Team": "a"}, cookies={"visit": "b"})

    async def collect(events):
        return [event async for event in events]

    def call(method, *arguments, **keywords):
        result = getattr(client, method)(*arguments, **keywords)
        if inspect.isasyncgen(result):
            result = collect(result)
        if inspect.iscoroutine(result):
            return asyncio.run(result)
        return list(result) if inspect.isgenerator(result) else result

    return call


def test_generate_sends_what_lorax_client_sends(call, server):
    server.replies.append((200, [{"generated_text": "x"}]))
    response_format = {"type": "json_object", "schema": {"const": None}}
    reply = call("generate", "hi", "org/a", stop_sequences=["."], response_format=response_format)
    [(path, headers, body)] = server.received
    assert (reply.generated_text, path, headers["X-Team"], headers["Cookie"]) == ("x", "/", "a", "visit=b")
    assert (body["inputs"], body["stream"], len(body["parameters"])) == ("hi", False, 22)
    assert {name: value for name, value in body["parameters"].items() if value} == {
        "adapter_id": "org/a",
        "stop": ["."],
        "details": True,
        "response_format": response_format,
    }


def test_a_stream_skips_comments_and_takes_long_events(call, server):
    text = "x" * 300_000
    server.replies.append(
        (200, ":\n\n" + event({"token": TOKEN}) + event({"token": TOKEN, "generated_text": text}))
    )
    assert [event.generated_text for event in call("generate_stream", "hi")] == [None, text]


def test_events_may_be_cut_at_any_byte():
    reader = EventReader()
    stream = (event({"token": TOKEN}).replace("\n", "\r\n") * 2).encode()
    assert [event.token.text for byte in stream for event in reader.feed(bytes([byte]))] == [
        TOKEN["text"]
    ] * 2


def test_encoder_calls(call, server):
    server.replies += [(200, {"embeddings": [0.5]}), (200, [{"word": "a"}]), (200, [[{"word": "a"}], []])]
    assert call("embed", "a").embeddings == [0.5]
    assert call("classify", "a").entities == [{"word": "a"}]
    assert [reply.entities for reply in call("classify_batch", ["a", "b"])] == [[{"word": "a"}], []]
    assert [path for path, _, _ in server.received] == ["/embed", "/classify", "/classify_batch"]


def test_a_call_that_pools_names_its_adapter_and_keeps_the_servers_message(call, server):
    server.replies.append((400, {"error": {"message": "no head"}, "error_type": "generation"}))
    with pytest.raises(errors.GenerationError, match=r"^no head$"):
        call("rerank", "q", ["a"], merged_adapters=MergedAdapters(**MERGE), truncate=True)
    [(path, _, body)] = server.received
    assert (path, body["truncate"], body["parameters"]["merged_adapters"]["ids"]) == ("/rerank", True, ["a"])
    with pytest.raises(TypeError, match="adapter"):
        call("embed", "a", adapter="org/a")


@pytest.mark.parametrize("method", ["generate", "generate_stream"])
@pytest.mark.parametrize(
    ("status", "reply", "error"),
    [
        (424, {"error": "why", "error_type": "generation"}, errors.GenerationError),
        (422, {"error": "why", "error_type": "validation"}, errors.ValidationError),
        (422, {"error": "why", "error_type": "template_error"}, errors.UnprocessableEntityError),
        (400, "why, in plain text", errors.BadRequestError),
        (502, "<html>why</html>", errors.UnknownError),
    ],
)
def test_failures_keep_their_message(call, server, method, status, reply, error):
    server.replies.append((status, reply))
    with pytest.raises(error, match="why"):
        call(method, "hi")


def test_an_error_event_is_raised(call, server):
    server.replies.append(
        (200, event({"token": TOKEN}) + event({"error": "full", "error_type": "overloaded"}))
    )
    with pytest.raises(errors.OverloadedError, match="full"):
        call("generate_stream", "hi")


@pytest.mark.parametrize(
    "keywords",
    [
        {"adapter_source": "HUB"},
        {"adapter_id": "a", "merged_adapters": MERGE},
        {"best_of": 2},
        {"best_of": 2, "do_sample": True, "seed": 1},
        {"repetition_penalty": 0},
        {"seed": -1},
        {"temperature": -1},
        {"top_k": 0},
        {"top_p": 1},
        {"typical_p": 0},
        {"truncate": 0},
        {"return_k_alternatives": 0},
    ],
    ids=str,
)
def test_bad_values_are_refused_by_name_before_they_are_sent(call, server, keywords):
    with pytest.raises(errors.ValidationError, match=next(iter(keywords))):
        call("generate", "hi", **keywords)
    assert not server.received


@pytest.mark.parametrize(
    "change", [{"ids": []}, {"weights": [1, 2]}, {"density": 2}, {"merge_strategy": "x"}]
)
def test_bad_merges_are_refused(change):
    with pytest.raises(errors.ValidationError, match=next(iter(change))):
        MergedAdapters(**{**MERGE, **change})


def test_broken_connections_are_retried_a_bounded_number_of_times(server):
    server.replies += [HANG_UP, HANG_UP, (200, [{"generated_text": "x"}]), HANG_UP, HANG_UP]
    assert Client(server.url).generate("hi").generated_text == "x"
    with pytest.raises(requests.ConnectionError):
        Client(server.url, max_session_retries=1).generate("hi")
    assert len(server.received) == 5
