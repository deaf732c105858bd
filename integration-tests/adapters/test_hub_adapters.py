"""A base model and adapters from a mock Hub, through the real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.checkpoints import write_adapter, write_model
from harness.mock_hub import mock_hub
from harness.server import serve, wait_until

SERVER_TOKEN = "hf_of_the_server"
CALLER_TOKEN = "hf_of_a_caller"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    write_model(root / "model", "llama")
    write_adapter(root / "first", root / "model", r=4, target_modules=["q_proj", "v_proj"])
    write_adapter(root / "second", root / "model", r=8, target_modules=["down_proj"])
    return root


@pytest.fixture(scope="module")
def hub(files):
    with mock_hub() as hub:
        hub.publish("org/model", files / "model", token=SERVER_TOKEN)
        hub.publish("org/preloaded", files / "first", token=SERVER_TOKEN)
        yield hub


@pytest.fixture(scope="module")
def environment(hub, files):
    return {**hub.environment(files / "home"), "HUGGING_FACE_HUB_TOKEN": SERVER_TOKEN}


@pytest.fixture(scope="module")
def server(environment):
    flags = ["--preloaded-adapter-ids", "org/preloaded", "--dynamic-adapters", "true"]
    with serve("org/model", *flags, "--adapter-recheck-s", 0, "--json-output", env=environment) as server:
        yield server


def answer(server, **adapter):
    reply = server.generate("Hello there", max_new_tokens=4, ignore_eos_token=True, details=True, **adapter)
    return [(token["id"], token["logprob"]) for token in reply["details"]["tokens"]]


def from_folder(server, folder):
    return answer(server, adapter_id=str(folder), adapter_source="local")


def failure(server, **adapter):
    response = server.post("/generate", {"inputs": "Hello", "parameters": {"max_new_tokens": 1, **adapter}})
    assert response.status_code == 424
    return response.json()["error"]


def test_info_names_the_hubs_commit(server, hub):
    info = server.get("/info").json()
    assert (info["model_id"], info["model_pipeline_tag"]) == ("org/model", "text-generation")
    assert info["model_sha"] == hub.repositories["org/model"].commit


def test_a_hub_adapter_answers_as_its_folder_does_and_follows_new_commits(server, hub, files):
    answers = [answer(server)]
    for version in ("first", "second"):
        hub.publish("org/public", files / version)
        answers.append(answer(server, adapter_id="org/public"))
        assert answers[-1] == from_folder(server, files / version)
        assert answers[-1] not in answers[:-1]


def test_a_loaded_private_adapter_is_refused_to_others_as_if_it_did_not_exist(server, hub, files):
    as_missing = failure(server, adapter_id="org/private")
    assert "org/private" in as_missing
    hub.publish("org/private", files / "second", token=CALLER_TOKEN)
    assert answer(server, adapter_id="org/private", api_token=CALLER_TOKEN) == from_folder(
        server, files / "second"
    )
    assert failure(server, adapter_id="org/private") == as_missing
    assert failure(server, adapter_id="org/private", api_token="hf_wrong") == as_missing


def test_the_servers_token_fetches_preloaded_adapters_and_no_others(server, hub, files):
    assert answer(server, adapter_id="org/preloaded") == from_folder(server, files / "first")
    hub.publish("org/internal", files / "first", token=SERVER_TOKEN)
    assert "was not found" in failure(server, adapter_id="org/internal")


def test_requests_are_served_during_a_slow_download(server, hub, files):
    repository = hub.publish("org/slow", files / "first")
    repository.files["README.md"] = b"Makes this a commit that the store has not seen."
    repository.may_download.clear()
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(answer, server, adapter_id="org/slow")
        wait_until(repository.download_began.is_set, "the download")
        expected = from_folder(server, files / "first")
        assert not slow.done()
        repository.may_download.set()
        assert slow.result() == expected


def test_logs_are_json_and_tokens_reach_no_log_or_command_line(server):
    failure(server, adapter_id="org/missing", api_token=CALLER_TOKEN)
    assert all(json.loads(line) for line in server.log().splitlines())
    assert "hf_of_" not in server.log() + str([process.cmdline() for process in server.children()])


def test_a_cached_model_starts_while_the_hub_is_down(server, hub, files, environment, monkeypatch):
    monkeypatch.setattr(hub, "is_down", True)
    flags = [
        "--adapter-source",
        "local",
        "--adapter-id",
        files / "first",
        "--preloaded-adapter-ids",
        files / "second",
    ]
    with serve("org/model", *flags, env=environment) as restarted:
        assert "Using the cached copy of org/model" in restarted.log()
        assert answer(restarted) == from_folder(server, files / "first")
        assert answer(restarted, adapter_id=str(files / "second")) == from_folder(server, files / "second")
        # Preloading has turned dynamic loading off.
        assert "dynamic" in failure(restarted, adapter_id=str(files / "other")).lower()
