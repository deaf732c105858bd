"""Base models from an S3 server."""

import time

import pytest

from graft_common.errors import LaunchError
from graft_store.models.name import ModelName
from graft_store.models.sources import open_model
from harness.s3_server import s3_server

SMALL = {"config.json": b"{}", "tokenizer.json": b"t"}


@pytest.fixture(scope="module")
def s3():
    with s3_server() as s3, pytest.MonkeyPatch.context() as patch:
        for name, value in s3.environment().items():
            patch.setenv(name, value)
        yield s3


def opened(model_id, cache, with_code=False):
    return open_model(ModelName.parse(model_id, None, "s3"), cache, None, with_code)


def contents(model):
    return {file.name: file.read_bytes() for file in model.folder.iterdir()}


def test_weights_come_last_and_once_for_each_version(s3, tmp_path, monkeypatch):
    s3.upload(
        "models/a",
        SMALL | {"model.safetensors": b"one", "pytorch_model.bin": b"p", "step-9/model.safetensors": b"x"},
    )
    model = opened("s3://models/a", tmp_path)
    assert contents(model) == SMALL
    model.fetch_weights()
    assert contents(model) == SMALL | {"model.safetensors": b"one"}
    monkeypatch.setenv("PREDIBASE_MODEL_BUCKET", "models")
    assert contents(opened("a", tmp_path)) == contents(model)

    s3.upload("models/a", {"model.safetensors": b"two"})
    changed = opened("a", tmp_path)
    changed.fetch_weights()
    assert contents(changed)["model.safetensors"] == b"two" and changed.commit != model.commit


def test_code_is_fetched_only_if_it_is_trusted(s3, tmp_path):
    code = {"modeling_own.py": b"m"}
    s3.upload("models/own", SMALL | code)
    assert contents(opened("models/own", tmp_path)) == SMALL
    assert contents(opened("models/own", tmp_path, with_code=True)) == SMALL | code


@pytest.mark.parametrize("route", ["/models", "/models/busy/model.safetensors"])
def test_a_download_outlasts_a_busy_s3(s3, tmp_path, monkeypatch, route):
    s3.upload("models/busy", SMALL | {"model.safetensors": b"one"})
    failures = [503] * 4
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(
        s3, "intercept", lambda request: request.path == route and failures and failures.pop()
    )
    model = opened("models/busy", tmp_path)
    model.fetch_weights()
    assert (contents(model)["model.safetensors"], failures) == (b"one", [])


def test_weights_that_change_meanwhile_are_not_kept(s3, tmp_path):
    s3.upload("models/b", SMALL | {"model.safetensors": b"one"})
    model = opened("models/b", tmp_path)
    s3.upload("models/b", {"model.safetensors": b"two"})
    with pytest.raises(LaunchError, match="changed while it was fetched"):
        model.fetch_weights()
    assert contents(model) == SMALL


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "was not found in S3"),
        ({"adapter_config.json": b"{}"}, "is an adapter"),
        (SMALL, "has no weights"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(s3, tmp_path, files, message):
    s3.upload(f"models/{tmp_path.name}", files)
    with pytest.raises(LaunchError, match=message):
        opened(f"s3://models/{tmp_path.name}", tmp_path).fetch_weights()
