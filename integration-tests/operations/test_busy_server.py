"""A tiny model under tight limits: overload, departures, too many adapters, and a lost shard."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote, urlsplit

import pytest
import requests

from harness.checkpoints import write_adapter, write_model
from harness.replies import metric, stream
from harness.request_logger import request_logger
from harness.server import serve, wait_until

PLACES = 32
# Far more than can be made while a test runs.
ENDLESS = {"max_new_tokens": 200_000, "ignore_eos_token": True}
LONG_CONTEXT = ["--max-total-tokens", 2**18, "--max-batch-total-tokens", 2**18]
PAGE = "http://page.test"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=2**18)


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    names = ["one", "two", "three", "four", "fünf 🦀"]
    return [str(write_adapter(folder / name, model, seed=seed)) for seed, name in enumerate(names)]


@pytest.fixture(scope="module")
def logger():
    with request_logger() as logger:
        yield logger


@pytest.fixture(scope="module")
def server(model, logger):
    flags = [*LONG_CONTEXT, "--max-concurrent-requests", PLACES, "--default-adapter-source", "local"]
    flags += ["--max-active-adapters", 2, "--adapter-cycle-time-s", 1]
    flags += [
        "--cors-allow-origin",
        PAGE,
        "--cors-allow-credentials",
        "true",
        "--cors-expose-header",
        "x-model-id",
    ]
    with serve(model, *flags, env={"REQUEST_LOGGER_URL": f"{logger[0]}?key=secret"}) as server:
        yield server


def wait_until_running(server, count):
    wait_until(lambda: metric(server, "lorax_batch_current_size") == count, f"{count} running requests")


def send_without_reading(server, path, body):
    payload = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: graft\r\ncontent-type: application/json"
    address = urlsplit(server.url)
    connection = socket.create_connection((address.hostname, address.port))
    connection.sendall(f"{head}\r\ncontent-length: {len(payload)}\r\n\r\n".encode() + payload)
    return connection


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_a_client_that_leaves_frees_its_blocks(server, path):
    dropped = metric(server, 'lorax_request_failure{err="dropped"}')
    with send_without_reading(server, path, {"inputs": "Hello", "parameters": ENDLESS}):
        wait_until_running(server, 1)
    wait_until_running(server, 0)
    assert metric(server, "lorax_batch_current_max_tokens") == 0
    assert metric(server, 'lorax_request_failure{err="dropped"}') == dropped + 1


def test_a_stop_string_frees_its_blocks(server):
    first = server.generate("Hello", max_new_tokens=9, ignore_eos_token=True)["generated_text"]
    stop = next(character for character in first if character.isascii())
    assert (
        server.generate("Hello", stop=[stop], **ENDLESS)["generated_text"] == first[: first.index(stop) + 1]
    )
    wait_until_running(server, 0)


def test_overload_is_refused_until_a_place_is_free(server):
    body = {"model": "", "prompt": "Hello", "n": PLACES, "max_tokens": 200_000, "ignore_eos": True}
    with send_without_reading(server, "/v1/completions", body):
        wait_until_running(server, PLACES)
        for path, refused in [("/generate", {"inputs": "Hello"}), ("/v1/completions", body)]:
            response = server.post(path, refused)
            assert (response.status_code, response.json()["error_type"]) == (429, "overloaded")
            assert response.headers["retry-after"] == "1"
        assert [event["error_type"] for event in stream(server, "Hello")] == ["overloaded"]
        assert server.get("/health").status_code == 200
    wait_until_running(server, 0)
    server.generate("Hello", max_new_tokens=1)


def test_more_adapters_than_fit_and_mixed_settings_all_get_their_own_answers(server, adapters):
    settings = [
        {"temperature": 0},
        {"temperature": 1.5, "top_k": 9, "seed": 1},
        {"frequency_penalty": 2, "repetition_penalty": 1.5},
        {"watermark": True, "typical_p": 0.5, "seed": 2},
    ]
    jobs = [{"adapter_id": adapter, **setting} for setting in settings for adapter in [None, *adapters]]

    def answer(index):
        reply = server.generate("Hello" * (index + 1), max_new_tokens=12, details=True, **jobs[index])
        return [token["id"] for token in reply["details"]["tokens"]]

    alone = [answer(index) for index in range(len(jobs))]
    with ThreadPoolExecutor(len(jobs)) as pool:
        assert list(pool.map(answer, range(len(jobs)))) == alone
    assert (
        len({str(server.generate("Hi", adapter_id=it, max_new_tokens=12)) for it in [None, *adapters]}) == 6
    )


def test_an_adapter_gets_its_turn_although_the_residents_are_never_idle(server, adapters):
    done = threading.Event()

    def keep_busy(adapter, length):
        while not done.is_set():
            server.generate("Hello", adapter_id=adapter, max_new_tokens=length, ignore_eos_token=True)

    with ThreadPoolExecutor(6) as pool:
        try:
            traffic = [pool.submit(keep_busy, it, length) for it in adapters[:2] for length in (31, 47, 73)]
            wait_until_running(server, 6)
            assert server.generate("Hello", adapter_id=adapters[2], max_new_tokens=2)
        finally:
            done.set()
    for each in traffic:
        each.result()


def test_an_adapters_name_stays_text_in_headers(server, adapters):
    parameters = {"adapter_id": adapters[-1], "max_new_tokens": 1}
    headers = server.post("/generate", {"inputs": "Hello", "parameters": parameters}).headers
    assert (unquote(headers["x-adapter-id"]), headers["x-adapter-source"]) == (adapters[-1], "local")
    hostile = {"inputs": "Hello", "parameters": {"adapter_id": "a\r\nx-injected: 1"}}
    assert server.post("/generate_stream", hostile).headers["x-adapter-id"] == "a%0D%0Ax-injected: 1"


def test_the_request_logger_gets_each_success_and_no_token(server, model, adapters, logger):
    url, records = logger
    options = {"adapter_id": adapters[0], "api_token": "private", "ignore_eos_token": True}
    reply = server.generate("Log me", max_new_tokens=3, **options)
    record = next(it for it in iter(lambda: records.get(timeout=60), None) if it["input"] == "Log me")
    texts = {"input": "Log me", "output": reply["generated_text"]}
    assert record == {"tokens": 10, "adapter_id": adapters[0], "model_id": str(model), **texts}
    assert server.get("/info").json()["request_logger_url"] == url


def test_only_the_listed_origin_may_call_from_a_browser(server):
    def preflight(origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return requests.options(f"{server.url}/generate", headers=headers, timeout=60).headers

    allowed = preflight(PAGE)
    assert (allowed["access-control-allow-origin"], allowed["access-control-allow-credentials"]) == (
        PAGE,
        "true",
    )
    assert "access-control-allow-origin" not in preflight("http://other.test")
    assert (
        server.get("/info", headers={"origin": PAGE}).headers["access-control-expose-headers"] == "x-model-id"
    )


def test_start_up_adapters_are_the_only_ones_served(server, model, adapters):
    flags = [*LONG_CONTEXT, "--adapter-source", "local", "--adapter-id", adapters[0]]
    with serve(model, *flags, "--preloaded-adapter-ids", adapters[1]) as fixed:
        for named, serving in [(None, adapters[0]), (adapters[1], adapters[1])]:
            expected = server.generate("Hello", adapter_id=serving, max_new_tokens=8)
            assert fixed.generate("Hello", adapter_id=named, max_new_tokens=8) == expected
        assert [listed["id"] for listed in fixed.get("/v1/models").json()["data"]] == [
            str(model),
            *adapters[:2],
        ]
        refused = fixed.post("/generate", {"inputs": "Hello", "parameters": {"adapter_id": adapters[2]}})
        assert refused.status_code == 424 and "--dynamic-adapters" in refused.json()["error"]
