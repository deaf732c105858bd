"""Adapters from S3, Predibase and a confined folder, through the real server."""

import pytest

from harness.checkpoints import write_adapter, write_model
from harness.s3_server import mock_gateway, s3_server
from harness.server import serve


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    files = tmp_path_factory.mktemp("files")
    write_model(files / "model", "llama")
    for seed, name in enumerate(("root/first", "root/second", "outside")):
        write_adapter(files / name, files / "model", seed=seed)
    return files


@pytest.fixture(scope="module")
def s3():
    with s3_server() as s3:
        yield s3


@pytest.fixture(scope="module")
def server(files, s3):
    s3.upload("bucket/second", files / "root/second")
    flags = ["--adapter-root", files / "root", "--adapter-recheck-s", 0, "--predibase-api-token", "pb_secret"]
    flags += ["--adapter-bucket", "bucket"]
    with mock_gateway() as gateway:
        gateway.replies["pb_secret", "/v2/repos/repo/version/1"] = {"adapterPath": "bucket/second"}
        environment = s3.environment() | {"PREDIBASE_GATEWAY_ENDPOINT": gateway.url}
        with serve(files / "model", *flags, "--admin-key", "admin_secret", env=environment) as server:
            yield server


def answer(server, source=None, adapter_id=None):
    options = {"max_new_tokens": 4, "ignore_eos_token": True, "details": True}
    reply = server.generate(
        "A prompt of many blocks. " * 4, adapter_source=source, adapter_id=adapter_id, **options
    )
    return [(token["id"], token["logprob"]) for token in reply["details"]["tokens"]]


def failure(server, folder):
    parameters = {"adapter_source": "local", "adapter_id": str(folder)}
    response = server.post("/generate", {"inputs": "Hello", "parameters": parameters})
    assert response.status_code == 424
    return response.json()["error"]


def test_an_s3_adapter_answers_as_its_folder_does_and_follows_new_uploads(server, s3, files):
    answers = [answer(server)]
    for version in ("first", "second"):
        s3.upload("bucket/moving", files / "root" / version)
        answers.append(answer(server, "s3", "s3://bucket/moving"))
        assert answers[-1] == answer(server, "local", version)
        assert answers[-1] not in answers[:-1]


def test_the_servers_predibase_token_is_used_and_no_secret_is_passed_on(server):
    assert answer(server, "pbase", "repo/1") == answer(server, "local", "second")
    assert "_secret" not in server.log() + str([process.cmdline() for process in server.children()])


def test_a_folder_outside_the_root_is_refused(server, files):
    assert "--adapter-root" in failure(server, files / "outside")


def test_merging_serves_one_adapter_to_all_and_refuses_others(server, s3, files):
    flags = ["--merge-adapter-weights", "--adapter-source", "s3", "--adapter-id", "bucket/second"]
    with serve(files / "model", *flags, env=s3.environment()) as merged:
        assert "stays separate" in merged.log()
        assert answer(merged) == answer(server, "local", "second")
        assert "dynamic" in failure(merged, files / "root/first").lower()
