"""Who may call, and what they can reach, on a server that is told nothing about folders or buckets."""

import json
import re

import psutil
import pytest

from harness.checkpoints import write_adapter, write_model
from harness.mock_hub import mock_hub
from harness.processes import find
from harness.s3_server import s3_server
from harness.server import serve, wait_until

KEYS = ["first key", "second"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    files = tmp_path_factory.mktemp("access")
    write_model(files / "model", "llama", max_position_embeddings=8192)
    for seed, name in enumerate(["work/own", "data/team/own", "preloaded", "listed", "outside"]):
        write_adapter(files / name, files / "model", seed=seed)
    (files / "names.json").write_text(json.dumps({"listed": str(files / "listed")}))
    return files


@pytest.fixture(scope="module")
def hub():
    with mock_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def server(files, hub):
    flags = [
        "--hostname",
        "localhost",
        "--api-key",
        KEYS[0],
        "--api-key",
        KEYS[1],
        "--max-total-tokens",
        8192,
    ]
    flags += ["--preloaded-adapter-ids", files / "preloaded", "--adapter-source", "local"]
    flags += ["--dynamic-adapters", "true", "--adapter-names", files / "names.json"]
    with s3_server() as s3:
        s3.upload("payroll/one", files / "outside")
        env = hub.environment(files / "home") | s3.environment()
        env |= {"ADAPTER_ROOT": "", "HUGGINGFACE_HUB_CACHE": files / "data", "ADMIN_KEY": "of the operator"}
        with serve(files / "model", *flags, env=env, cwd=files / "work") as server:
            yield server


def post(server, path, body, key=KEYS[0]):
    return server.post(path, body, headers={"Authorization": f"Bearer {key}"})


def ask(server, adapter_id=None, key=KEYS[0], prompt="Hello", **parameters):
    parameters |= {"adapter_id": adapter_id and str(adapter_id), "max_new_tokens": 1}
    return post(server, "/generate", {"inputs": prompt, "parameters": parameters}, key)


def test_every_key_works_and_no_word_of_one(server):
    assert [ask(server, key=key).status_code for key in [*KEYS, "first", "the"]] == [200, 200, 401, 401]


def test_localhost_is_the_only_address(server):
    [router] = find(server, "graft-router")
    listening = [each for each in router.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    assert [each.laddr.ip for each in listening] == ["127.0.0.1"]


def test_the_start_says_that_keys_are_on_and_names_its_variables_without_their_values(server):
    [variables] = [line for line in server.log().splitlines() if line.startswith("From the environment: ")]
    assert all(name in variables for name in ("ADMIN_KEY", "HUGGINGFACE_HUB_CACHE", "S3_ENDPOINT_URL"))
    assert "API_KEY" not in variables and "ADAPTER_ROOT" not in variables
    assert "on: callers need one of 2 keys" in server.log()
    assert not any(key in server.log() for key in (KEYS[0], "of the operator"))


def test_callers_reach_the_usual_folders_and_what_the_operator_named(server, files):
    for adapter_id in ("own", files / "work/own", "team/own", files / "preloaded", "listed"):
        assert ask(server, adapter_id).status_code == 200
    refused = ask(server, files / "outside")
    assert (refused.status_code, "--adapter-root" in refused.text) == (424, True)
    merge = {"ids": ["own", str(files / "outside")], "weights": [1, 1]}
    assert "--adapter-root" in ask(server, merged_adapters=merge).text

    naming = {"lora_name": "given", "lora_path": str(files / "outside")}
    assert post(server, "/v1/load_lora_adapter", naming, "of the operator").status_code == 200
    assert (ask(server, "given").status_code, ask(server, files / "outside").status_code) == (200, 424)


def test_a_bucket_that_the_operator_did_not_name_is_refused(server):
    refused = ask(server, "s3://payroll/one", adapter_source="s3")
    assert (refused.status_code, "--adapter-bucket" in refused.text) == (424, True)


def test_a_hub_that_limits_its_rate_is_not_reported_as_a_missing_model(server, hub):
    hub.failures, hub.failure = 1, (429, {"Retry-After": 900})
    reply = post(server, "/v1/completions", {"model": "org/any", "adapter_source": "hub", "prompt": "Hello"})
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "900")


def test_the_input_limit_follows_the_total_and_many_stop_strings_need_no_flag(server):
    reply = ask(server, prompt="a" * 4200, details=True, stop=[f"stop {number}" for number in range(64)])
    assert reply.json()["details"]["prompt_tokens"] > 4200


def test_the_log_and_the_metrics_say_which_key_called_and_never_what_it_is(server):
    def counted():
        text = server.get("/metrics", headers={"Authorization": f"Bearer {KEYS[0]}"}).text
        found = re.search(r'graft_per_caller_generated_tokens_total{caller="api-key-2"} (\d+)', text)
        assert KEYS[0] not in text
        return int(found[1]) if found else 0

    before = counted()
    body = {"inputs": "Hello", "parameters": {"max_new_tokens": 7, "ignore_eos_token": True}}
    assert post(server, "/generate", body, KEYS[1]).ok
    wait_until(lambda: counted() >= before + 7, "the caller's tokens")
    wait_until(lambda: re.search(r'caller="?api-key-2.*generated_tokens=7', server.log()), "its log line")
    assert KEYS[0] not in server.log()
