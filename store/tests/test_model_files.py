import codecs
import json
import time
from dataclasses import replace

import pytest
import typer
from huggingface_hub import constants, hf_api
from typer.testing import CliRunner

from graft_common.errors import LaunchError
from graft_launcher.config.overrides import ModelOverrides, RopeScaling
from graft_server.weights.files import TensorFiles
from graft_store.models.gguf.file_names import choose_parts
from graft_store.models.name import ModelName
from graft_store.models.sources import open_model
from graft_tools.download_weights import download_weights
from harness.gguf_files import FIXTURES, rewrite
from harness.mock_hub import mock_hub

SMALL_FILES = {
    "config.json": b"{}",
    "tokenizer.model": b"t",
    "vocab.txt": b"v",
    "chat_template.jinja": b"j",
    "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}]).encode(),
    "1_Pooling/config.json": b"p",
    "model.safetensors.index.json": json.dumps(
        {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    ).encode(),
}
WEIGHTS = {"1.safetensors": b"1", "2.safetensors": b"2"}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 12345\n" % (b"4d" * 32)
CLUTTER = dict.fromkeys(
    [
        "consolidated.safetensors",
        "original/model.safetensors",
        "onnx/model.onnx",
        "pytorch_model.bin",
        "train.py",
    ],
    b"x",
)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub() as hub:
        # huggingface_hub read its environment when it was imported.
        environment = hub.environment(tmp_path)
        endpoint = environment["HF_ENDPOINT"]
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield hub


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds that each retry would have waited."""
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    return pauses


def open_named(model_id, cache, token=None):
    return open_model(ModelName.parse(str(model_id), None, "hub"), cache, token, with_code=False)


def test_small_files_come_first_and_then_one_copy_of_the_weights(hub, tmp_path):
    repository = hub.publish("org/model", {**SMALL_FILES, **WEIGHTS, **CLUTTER})
    model = open_named("org/model", tmp_path)
    assert sorted(repository.downloads) == sorted(SMALL_FILES)
    assert (model.commit, model.pipeline_tag) == (repository.commit, "text-generation")
    model.fetch_weights()
    open_named("org/model", tmp_path).fetch_weights()
    assert sorted(repository.downloads) == sorted({**SMALL_FILES, **WEIGHTS})


def test_embedding_dim_fetches_its_layer_alone_and_one_that_is_missing_is_explained(hub, tmp_path):
    layers = {f"2_Dense_{size}/model.safetensors": b"d" for size in (256, 512)}
    repository = hub.publish("org/model", {"config.json": b"{}", **layers})
    name = replace(ModelName.parse("org/model", None, "hub"), embedding_dim=256)
    model = open_model(name, tmp_path, None, with_code=False)
    assert sorted(repository.downloads) == ["2_Dense_256/model.safetensors", "config.json"]
    with pytest.raises(LaunchError, match=r"needs 2_Dense_300/model\.safetensors"):
        ModelOverrides(None, None, 300).apply(model.folder, tmp_path / "view")


def test_trusted_code_comes_with_the_small_files_even_for_a_model_that_is_cached(hub, tmp_path):
    code = {"modeling_own.py": b"m", "own.tiktoken": b"t"}
    hub.publish("org/model", {**SMALL_FILES, **WEIGHTS, **code})
    open_named("org/model", tmp_path).fetch_weights()
    model = open_model(ModelName.parse("org/model", None, "hub"), tmp_path, None, with_code=True)
    assert {name: (model.folder / name).read_bytes() for name in code} == code


def test_a_cached_model_opens_while_the_hub_is_down_if_it_is_whole(hub, tmp_path):
    hub.publish("org/model", {**SMALL_FILES, **WEIGHTS})
    online = open_named("org/model", tmp_path)
    online.fetch_weights()
    hub.is_down = True
    offline = open_named("org/model", tmp_path)
    offline.fetch_weights()
    assert (offline.folder, offline.commit) == (online.folder, online.commit)
    (offline.folder / "2.safetensors").unlink()
    with pytest.raises(LaunchError, match=r"lacks 2\.safetensors"):
        offline.fetch_weights()
    with pytest.raises(LaunchError, match=r"not in the cache.*503"):
        open_named("org/other", tmp_path)


@pytest.mark.parametrize(
    ("model_id", "message"),
    [
        ("org/missing", "'org/missing' is not a folder and was not found"),
        ("org/onnx@v9", "no revision 'v9'"),
        ("org/gated", "is gated.*HF_TOKEN"),
        ("org/adapter", "is an adapter"),
        ("org/onnx", "has no weights"),
        ("/no/such/folder", "neither a folder"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(hub, tmp_path, model_id, message):
    hub.publish("org/onnx", {"config.json": b"{}", "model.onnx": b"o"})
    hub.publish("org/gated", {"config.json": b"{}"}, token="owner", gated=True)
    hub.publish("org/adapter", {"adapter_config.json": b"{}"})
    with pytest.raises(LaunchError, match=message):
        open_named(model_id, tmp_path).fetch_weights()


def test_a_download_outlasts_a_busy_hub_and_waits_as_told(hub, tmp_path, pauses):
    repository = hub.publish("org/model", {**SMALL_FILES, **WEIGHTS})
    hub.failures, hub.failure = 2, (429, {"Retry-After": 70})
    model = open_named("org/model", tmp_path)
    repository.failed_downloads, hub.failure = 1, (503, {"Retry-After": 9})
    model.fetch_weights()
    assert {name: (model.folder / name).read_bytes() for name in WEIGHTS} == WEIGHTS
    assert pauses == [70, 70, 9]


def test_files_with_a_byte_order_mark_are_read_as_clean_ones(hub, tmp_path):
    marked = {name: codecs.BOM_UTF8 + body for name, body in SMALL_FILES.items()}
    repository = hub.publish("org/model", {**marked, **WEIGHTS, **CLUTTER})
    model = open_named("org/model", tmp_path)
    model.fetch_weights()
    assert sorted(repository.downloads) == sorted({**SMALL_FILES, **WEIGHTS})
    scaled = ModelOverrides(None, RopeScaling("linear", 2)).apply(model.folder, tmp_path / "scaled")
    assert json.loads((scaled / "config.json").read_text())["rope_scaling"]["factor"] == 2


@pytest.mark.parametrize("name", ["modules.json", "model.safetensors.index.json"])
def test_a_git_lfs_pointer_is_called_one(hub, tmp_path, name):
    hub.publish("org/model", {**SMALL_FILES, **WEIGHTS, name: LFS_POINTER})
    with pytest.raises(LaunchError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        open_named("org/model", tmp_path).fetch_weights()


def test_pickled_weights_are_fetched_where_there_are_no_others(hub, tmp_path):
    wanted = {
        "config.json": b"{}",
        "pytorch_model.bin.index.json": b'{"weight_map": {"w": "a.bin"}}',
        "a.bin": b"w",
    }
    model = hub.publish("org/pickled", wanted | {"training_args.bin": b"t"})
    open_named("org/pickled", tmp_path).fetch_weights()
    assert model.downloads == list(wanted)


def test_download_weights_takes_loraxs_arguments(hub, tmp_path):
    model = hub.publish("org/model", {"config.json": b"{}", "model.safetensors": b"w"}, token="owner")
    adapter = hub.publish("org/adapter", {"adapter_config.json": b"{}", "adapter_model.bin": b"a"})
    app = typer.Typer()
    app.command()(download_weights)
    arguments = (
        "org/model --revision main --extension .safetensors --no-auto-convert --source hub --json-output"
    )
    arguments += " --adapter-id org/adapter --adapter-source hub --api-token owner --logger-level INFO"
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output
    assert (model.downloads, adapter.downloads) == (list(model.files), list(adapter.files))
    assert all(json.loads(line)["level"] == "INFO" for line in result.stderr.splitlines())


def test_a_gguf_model_is_planned_from_its_headers_and_only_its_parts_are_fetched(hub, tmp_path, monkeypatch):
    (tmp_path / "repo/Q8_0").mkdir(parents=True)
    rewrite(tmp_path / "repo/Q8_0/tiny-q8_0.gguf", types={"": "Q8_0"}, split_max_tensors=20)
    for name in ("tiny-BF16.gguf", "mmproj-Q8_0.gguf", "config.json"):
        (tmp_path / "repo" / name).write_text("{}")
    repository, cache = hub.publish("org/tiny-GGUF", tmp_path / "repo"), tmp_path / "cache"
    model = open_named("org/tiny-GGUF:Q8_0", cache)
    assert (model.id, model.commit) == ("org/tiny-GGUF:Q8_0", repository.commit)
    assert not list(cache.rglob("*.gguf"))
    by_path = open_named(tmp_path / "repo/Q8_0/tiny-q8_0-00002-of-00002.gguf", tmp_path / "repo/config.json")
    assert (model.folder / "config.json").read_text() == (by_path.folder / "config.json").read_text()

    model.fetch_weights()
    assert set(repository.downloads) == {f"Q8_0/tiny-q8_0-0000{part}-of-00002.gguf" for part in (1, 2)}
    tensors = TensorFiles(model.folder)
    assert "model.embed_tokens.weight.Q8_0" in tensors and "model.norm.weight" in tensors
    for model_id, cause in {
        "org/tiny-GGUF:F16": "no file for F16.*tiny-BF16.gguf",
        "org/tiny-GGUF:tiny": "several files",
        "org/tiny-GGUF:BF16": "not a GGUF file",
        "org/tiny-GGUF": "must name one",
    }.items():
        with pytest.raises(LaunchError, match=cause):
            open_named(model_id, cache).fetch_weights()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_named("org/tiny-GGUF:Q8_0", cache).folder == model.folder


def test_a_gguf_files_name_may_have_spaces_and_capitals(tmp_path):
    (folder := tmp_path / "my models").mkdir()
    rewrite(folder / "My Q8_0.gguf", split_max_tensors=20)
    parts = [file.rename(file.with_suffix(".GGUF")) for file in sorted(folder.iterdir())]
    assert "model.norm.weight" in TensorFiles(open_named(parts[1], tmp_path).folder)
    with pytest.raises(LaunchError, match=r"must name one.*My Q8_0"):
        open_named(folder, tmp_path)
    with pytest.raises(LaunchError, match="is no file that exists"):
        open_named(folder / "other.GGUF", tmp_path)
    assert choose_parts("org/repo", "Q4_0", ["a-Q4_0.GGUF", "a-Q8_0.GGUF"]) == ["a-Q4_0.GGUF"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-100], "is cut off: it has"),
        (lambda data: data[: len(data) // 2].ljust(len(data), b"\0"), "only zeros.*unfinished download"),
        (lambda data: b"", "tiny.gguf is empty"),
        (lambda data: data[:3000], "cut off within its header"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "header of tiny.gguf is damaged"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: b"PK" + data, "not a GGUF file"),
        (lambda data: LFS_POINTER, "Git LFS pointer"),
        (lambda data: data.replace(b"0.ffn_norm", b"0.ssm_norm"), "tensor blk.0.ssm_norm.weight"),
        ({"types": {"ffn_up": "MXFP4"}}, "ffn_up.weight in MXFP4"),
        ({"metadata": {"general.architecture": "falcon"}}, "architecture 'falcon'"),
        ({"metadata": {"general.type": "adapter"}}, "is an adapter"),
        ({"metadata": {"general.architecture": "clip"}}, r"vision tower \(mmproj\)"),
        ({"metadata": {"llama.pooling_type": 1}}, "llama.pooling_type to 1"),
        ({"metadata": {"llama.rope.dimension_count": 4}}, "llama.rope.dimension_count to 4"),
        ({"metadata": {"llama.block_count": None}}, "lacks llama.block_count"),
        ({"metadata": {"tokenizer.ggml.model": "gpt2"}}, "tokenizer.ggml.pre is 'default'"),
        ({"metadata": {"tokenizer.ggml.scores": None}}, "incomplete or damaged"),
        ({"metadata": {"split.tensors.count": 99}}, "one part of a split model"),
    ],
)
def test_a_gguf_file_that_cannot_be_served_is_refused_with_the_cause(tmp_path, change, cause):
    file = tmp_path / "tiny.gguf"
    if callable(change):
        file.write_bytes(change((FIXTURES / "llama.gguf").read_bytes()))
    else:
        rewrite(file, **change)
    with pytest.raises(LaunchError, match=cause):
        open_named(file, tmp_path)
