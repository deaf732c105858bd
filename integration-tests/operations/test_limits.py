"""Keys, stalled clients, oversized inputs, and one adapter's share, on a tiny model."""

import asyncio
import json
import resource
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import aiohttp
import pytest
import requests

from harness.checkpoints import write_adapter, write_model
from harness.mock_hub import mock_hub
from harness.replies import metric
from harness.server import REQUEST_SECONDS, serve, wait_until

# Like Hub tokens, so that only the server's care keeps them from the Hub.
API_KEY, ADMIN_KEY = "hf_api_key", "hf_admin_key"
KEY = {"Authorization": f"Bearer {API_KEY}"}
ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
PLACES, PER_ADAPTER, LONGEST = 8, 6, 300
LONG_CONTEXT = ["--max-total-tokens", 2**18, "--max-batch-total-tokens", 2**18]
# Far more than can be made while a test runs.
ENDLESS = {"prompt": "Hello", "max_tokens": 200_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=2**18)


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), model)


@pytest.fixture(scope="module")
def hub(adapter):
    with mock_hub() as hub:
        hub.publish("org/public", adapter)
        yield hub


@pytest.fixture(scope="module")
def strict(model, hub, tmp_path_factory):
    """It has keys, few places, and little patience with its clients."""
    flags = [*LONG_CONTEXT, "--max-concurrent-requests", PLACES, "--max-input-length", LONGEST]
    env = {"API_KEY": API_KEY, "MAX_REQUESTS_PER_ADAPTER": PER_ADAPTER, "CLIENT_TIMEOUT_S": 2}
    env |= hub.environment(tmp_path_factory.mktemp("home"))
    with serve(model, *flags, "--admin-key", ADMIN_KEY, env=env) as server:
        yield server
        assert API_KEY not in server.log() and ADMIN_KEY not in server.log()


@pytest.fixture(scope="module")
def impatient(model, hub, tmp_path_factory):
    """It has a deadline for waiting, and takes steps so small that a long prompt misses it."""
    env = {"MAX_QUEUE_TIME_S": 2} | hub.environment(tmp_path_factory.mktemp("home"))
    with serve(
        model, *LONG_CONTEXT, "--max-step-tokens", 16, "--max-input-length", 250_000, env=env
    ) as server:
        yield server


def complete(server, model="", headers=KEY, **fields):
    body = {"model": model, "prompt": "Hello", "max_tokens": 1} | fields
    return server.post("/v1/completions", body, headers=headers)


def connect(server, sent=b""):
    address = urlsplit(server.url)
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(REQUEST_SECONDS)
    connection.connect((address.hostname, address.port))
    connection.sendall(sent)
    return connection


def completion_bytes(**body):
    payload = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: graft\r\nauthorization: Bearer {API_KEY}\r\n"
    return f"{head}content-type: application/json\r\ncontent-length: {len(payload)}\r\n\r\n{payload}".encode()


def wait_until_running(server, count):
    def is_running():
        return metric(server, "lorax_batch_current_size", headers=KEY) == count

    wait_until(is_running, f"{count} running requests")


def test_the_key_guards_every_route_but_the_health_checks(strict):
    paths = strict.get("/api-doc/openapi.json", headers=KEY).json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    routes += [("get", path) for path in ("/", "/docs/", "/api-doc/openapi.json", "/v1/models/a", "/nowhere")]
    for headers in ({}, {"Authorization": f"Bearer {API_KEY[:-1]}"}):
        replies = {
            it: requests.request(it[0], strict.url + it[1], headers=headers, timeout=60) for it in routes
        }
        assert {route for route, reply in replies.items() if reply.status_code != 401} == {
            ("get", path) for path in ("/", "/health", "/ping", "/ready")
        }
    assert replies["post", "/"].headers["www-authenticate"] == "Bearer"
    assert "API key" in replies["post", "/v1/completions"].json()["error"]["message"]
    assert complete(strict).ok and complete(strict, headers=ADMIN).ok
    assert [strict.get("/adapters", headers=key).status_code for key in (KEY, ADMIN)] == [401, 200]


def test_a_browser_may_ask_without_the_key_whether_it_may_send_one(strict):
    asked = {"Origin": "http://page.test", "Access-Control-Request-Method": "POST"}
    reply = requests.options(f"{strict.url}/generate", headers=asked, timeout=60)
    assert reply.ok and "authorization" in reply.headers["access-control-allow-headers"]


@pytest.mark.parametrize("key", [API_KEY, ADMIN_KEY])
def test_a_key_is_never_an_adapters_token(strict, hub, adapter, key):
    hub.publish(f"org/{key[3:]}", adapter, token=key)
    hub.publish("org/private", adapter, token="hf_own")
    headers = {"Authorization": f"Bearer {key}"}
    assert complete(strict, f"org/{key[3:]}", headers).status_code == 404
    assert complete(strict, f"org/{key[3:]}", headers, api_token=key).status_code == 404
    native = {"inputs": "a", "parameters": {"adapter_id": f"org/{key[3:]}", "max_new_tokens": 1}}
    assert strict.post("/generate", native, headers=headers).status_code == 424
    assert complete(strict, "org/private", headers, api_token="hf_own").ok


def test_clients_that_stall_before_or_between_requests_are_closed(strict):
    request = completion_bytes(model="", prompt="a", max_tokens=1)
    stalls = [(b"", b""), (request[:30], b""), (request[:-1], b"408"), (request, b"200")]
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(strict, sent)) for sent, _ in stalls]
        received = [stack.enter_context(connection.makefile("rb")).read() for connection in connections]
    assert [reply[9:12] for reply in received] == [status for _, status in stalls]


def test_a_client_that_stops_reading_loses_its_places_its_blocks_and_its_adapter(strict):
    body = ENDLESS | {"model": "org/public", "n": PER_ADAPTER, "stream": True, "logprobs": 20}
    with connect(strict, completion_bytes(**body)):
        wait_until_running(strict, PER_ADAPTER)
        wait_until_running(strict, 0)
        assert metric(strict, "lorax_batch_current_max_tokens", headers=KEY) == 0
        assert [it["running"] for it in strict.get("/adapters", headers=ADMIN).json()["adapters"]] == [0]
        assert complete(strict, "org/public", n=PER_ADAPTER).ok


def test_one_adapter_cannot_take_the_whole_server(strict):
    def hold(model, count):
        return connect(strict, completion_bytes(**ENDLESS, model=model, n=count))

    assert complete(strict, n=PER_ADAPTER + 1).status_code == 400
    with hold("org/public", PER_ADAPTER):
        wait_until_running(strict, PER_ADAPTER)
        capped = complete(strict, "org/public")
        assert (capped.status_code, capped.headers["retry-after"]) == (429, "1")
        assert "--max-requests-per-adapter" in capped.text
        with hold("", PLACES - PER_ADAPTER):
            wait_until_running(strict, PLACES)
            assert "--max-concurrent-requests" in complete(strict, n=PLACES // 4 + 1).text
            assert complete(strict, n=PLACES // 4).ok
    wait_until_running(strict, 0)


def test_unknown_adapters_leave_no_trace(strict):
    assert {complete(strict, f"org/ghost-{index}").status_code for index in range(3 * PLACES)} == {404}
    assert all("ghost" not in strict.get(path, headers=ADMIN).text for path in ("/adapters", "/metrics"))
    assert complete(strict, n=PER_ADAPTER).ok


def test_a_huge_prompt_is_refused_by_its_start_or_cut_to_its_tail(strict):
    huge = "".join(f"{number} é " for number in range(100_000))
    assert f"{LONGEST} tokens, but has more" in complete(strict, prompt=huge).text
    assert complete(strict, prompt="a" * (LONGEST - 1)).ok
    parameters = {"truncate": 50, "max_new_tokens": 1, "decoder_input_details": True}
    reply = strict.post("/generate", {"inputs": huge, "parameters": parameters}, headers=KEY).json()
    tail = strict.post("/tokenize", {"inputs": huge[-99:]}, headers=KEY).json()[-50:]
    assert [token["id"] for token in reply["details"]["prefill"]] == [token["id"] for token in tail]


def test_the_stated_depth_and_sizes_are_the_real_ones(strict):
    def nested(depth):
        return json.loads("[" * depth + "]" * depth)

    assert complete(strict, unknown=nested(126)).ok
    assert "at most 127" in complete(strict, unknown=nested(127)).text
    assert complete(strict, unknown="a" * (2**21 - 100)).ok
    assert complete(strict, unknown="a" * 2**21).status_code == 413
    assert strict.get("/health", headers={"x-long": "a" * 2**16}).status_code == 431


def test_only_the_same_salt_finds_a_prompt_in_the_cache(strict):
    def hits(**fields):
        before = metric(strict, "graft_prefix_cache_hit_tokens", headers=KEY)
        assert complete(strict, prompt="A secret. " * 20, **fields).ok
        return metric(strict, "graft_prefix_cache_hit_tokens", headers=KEY) - before

    assert [hits(cache_salt="mine"), hits(cache_salt="yours"), hits()] == [0, 0, 0]
    assert hits(cache_salt="mine") > 100


def test_the_deadline_ends_the_wait_for_an_adapter(impatient, hub, adapter):
    repository = hub.publish("org/slow", adapter)
    repository.may_download.clear()
    late = complete(impatient, "org/slow", headers={})
    assert (late.status_code, late.headers["retry-after"]) == (429, "1")
    assert "waiting for its adapter" in late.text and "--max-queue-time-s" in late.text
    repository.may_download.set()
    wait_until(lambda: complete(impatient, "org/slow", headers={}).ok, "the adapter")


def test_the_deadline_ends_the_wait_for_a_first_token_even_in_a_stream(impatient):
    late = complete(impatient, prompt=[5] * 250_000, stream=True)
    assert late.status_code == 429 and "waiting for its first token" in late.text
    wait_until_running(impatient, 0)
    assert complete(impatient, max_tokens=3, ignore_eos=True).json()["usage"]["completion_tokens"] == 3


def test_a_thousand_streams_are_open_at_once_in_a_small_router(model):
    streams, tokens = 1000, 20
    body = {"inputs": "Hello", "parameters": {"max_new_tokens": 4000, "ignore_eos_token": True}}

    async def read(session):
        response = await session.post("/generate_stream", json=body)
        for _ in range(tokens):
            while (line := await response.content.readline()).startswith((b":", b"\n")):
                pass
            assert line.startswith(b'data: {"token"')
        return response

    async def router_bytes_with_all_open(server):
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(server.url, connector=connector) as session:
            responses = await asyncio.gather(*(read(session) for _ in range(streams)))
            assert (
                metric(server, "lorax_batch_current_size") + metric(server, "lorax_queue_length") == streams
            )
            (router,) = [child for child in server.children() if child.name() == "graft-router"]
            size = router.memory_info().rss
            for response in responses:
                response.close()
            return size

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        # The server inherits too low a limit, and must raise it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, hard))
        server = stack.enter_context(serve(model, *LONG_CONTEXT, "--max-step-tokens", 2048))
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * streams, hard))
        size = asyncio.run(router_bytes_with_all_open(server))
        assert size < 200e6
        wait_until_running(server, 0)
