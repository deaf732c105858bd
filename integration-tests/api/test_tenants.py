"""Tenants' keys, adapters, limits and caches, from a file that changes while the server runs."""

import json
import subprocess

import anthropic
import openai
import pytest

from harness.checkpoints import write_adapter, write_model
from harness.processes import find
from harness.replies import events, metric
from harness.server import GRAFT, serve, wait_until

LIMITS = {
    "acme": {"adapters": ["sql", "acme/*"]},
    "small": {"tokens_per_minute": 60},
    "narrow": {"max_concurrent_requests": 1},
}


def new_key(file, name, *flags):
    command = [GRAFT, "key", name, "--tenants", file, *flags]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout.strip()


def edit(file, change):
    listing = json.loads(file.read_text())
    change(listing)
    file.write_text(json.dumps(listing))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    model = write_model(folder / "model", "llama", max_position_embeddings=4096)
    for name in ["acme/own", "other/own"]:
        write_adapter(folder / name, model)
    return folder


@pytest.fixture(scope="module")
def keys(folder):
    file = folder / "tenants.json"
    keys = {name: new_key(file, name) for name in LIMITS}
    keys |= {"acme again": new_key(file, "acme"), "scraper": new_key(file, "scraper", "--metrics-only")}
    edit(file, lambda listing: [listing[name].update(limits) for name, limits in LIMITS.items()])
    assert not any(key in file.read_text() for key in keys.values())
    return keys


@pytest.fixture(scope="module")
def server(folder, keys):
    flags = "--tenants tenants.json --lora-modules sql=acme/own --lora-modules secret=other/own"
    with serve(folder / "model", *flags.split(), "--adapter-metrics", 9, cwd=folder) as server:
        yield server


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def complete(server, key, **fields):
    body = {"model": "", "prompt": "Hello", "max_tokens": 2, "ignore_eos": True} | fields
    return server.post("/v1/completions", body, headers=bearer(key), stream=body.get("stream", False))


def test_a_tenant_uses_and_lists_only_its_own_adapters(server, keys):
    statuses = {"": 200, "sql": 200, "acme/own": 200, "secret": 403, "other/own": 403, "other/none": 403}
    statuses |= {"acme/../other/own": 403, "./acme/../other/own": 403}
    assert {name: complete(server, keys["acme"], model=name).status_code for name in statuses} == statuses
    merge = {"ids": ["sql", "secret"], "weights": [1, 1]}
    assert complete(server, keys["acme"], merged_adapters=merge).status_code == 403
    assert (
        server.post("/tokenize", {"model": "secret", "prompt": "a"}, headers=bearer(keys["acme"])).status_code
        == 403
    )
    for name, listed in {"acme": ["sql"], "small": []}.items():
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key=keys[name]) as client:
            assert [model.id for model in client.models.list()][1:] == listed
    assert server.get("/v1/models/secret", headers=bearer(keys["acme"])).status_code == 404
    assert complete(server, "guess").status_code == 401
    for key, error in {
        "guess": anthropic.AuthenticationError,
        keys["small"]: anthropic.PermissionDeniedError,
    }.items():
        with anthropic.Anthropic(base_url=server.url, api_key=key) as client, pytest.raises(error):
            client.messages.create(model="sql", max_tokens=1, messages=[{"role": "user", "content": "Hello"}])


def test_a_tenants_keys_share_a_prefix_cache_that_no_other_sees(server, keys):
    replies = [
        complete(server, keys[name], prompt=[7] * 40).json() for name in ["acme", "narrow", "acme again"]
    ]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 32]


def test_over_a_limit_is_a_429_that_says_when_to_retry(server, keys):
    assert complete(server, keys["small"], prompt=[7] * 10, max_tokens=650).ok
    refused = complete(server, keys["small"])
    # The bucket holds 60 of those 660 tokens, and drains at one a second.
    assert refused.status_code == 429 and 300 < int(refused.headers["Retry-After"]) <= 601

    with complete(server, keys["narrow"], max_tokens=4000, stream=True) as running:
        stream = events(running)
        next(stream)
        refused = complete(server, keys["narrow"])
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert complete(server, keys["acme"]).ok
    wait_until(lambda: complete(server, keys["narrow"]).ok, "the slot to come back")


def test_usage_is_in_the_metrics_which_only_a_key_for_them_reads(server, keys):
    series = [
        'graft_per_caller_generated_tokens_total{caller="acme"}',
        'graft_per_caller_requests_total{caller="acme",outcome="ok"}',
        'graft_per_adapter_queue_seconds_count{adapter="sql"}',
        'graft_per_adapter_decode_seconds_count{adapter="sql"}',
    ]
    before = [metric(server, each, headers=bearer(keys["scraper"])) for each in series]
    complete(server, keys["acme"], model="sql", max_tokens=5)
    after = [metric(server, each, headers=bearer(keys["scraper"])) for each in series]
    assert [new - old for new, old in zip(after, before, strict=True)] == [5, 1, 1, 1]
    assert server.get("/metrics", headers=bearer(keys["acme"])).status_code == 403
    assert complete(server, keys["scraper"]).status_code == 403


def test_an_edit_takes_effect_and_a_broken_one_changes_nothing(server, folder, keys):
    file = folder / "tenants.json"
    late = new_key(file, "late")
    edit(file, lambda listing: listing.pop("narrow"))
    wait_until(lambda: complete(server, keys["narrow"]).status_code == 401, "the key to be withdrawn")
    assert complete(server, late).ok

    for text, cause in {
        json.dumps({"late": {"keys": late}}): "expected a sequence",
        json.dumps({"late": {"keys": [late]}}): "must be hashes",
        '{"a": {"keys": []}, "a": {"keys": []}}': "the name a is taken",
    }.items():
        file.write_text(text)
        wait_until(lambda cause=cause: cause in server.log(), cause)
    [router] = find(server, "graft-router")
    router.kill()
    wait_until(lambda: server.log().count("the name a is taken") == 2, "a new router to read the file", 300)
    assert complete(server, late).ok and complete(server, keys["narrow"]).status_code == 401
    assert not any(key in server.log() for key in [late, *keys.values()])
