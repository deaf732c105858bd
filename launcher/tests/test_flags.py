import json
import logging
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from graft_common.errors import LaunchError
from graft_common.logs import ConsoleHandler
from graft_launcher import flag_docs
from graft_launcher.config.checks import check_flags, shard_count
from graft_launcher.config.command_line import build_command
from graft_launcher.config.network import collector_url, listen_address
from graft_launcher.config.notices import flag_notices
from graft_launcher.config.overrides import ModelOverrides
from graft_store.models.name import ModelName

LORAX_WORKING_FLAGS = """
    --model-id org/model --revision v1 --source hub --adapter-id org/a --adapter-source hub
    --default-adapter-source local --preloaded-adapter-ids a,b --preloaded-adapter-ids c
    --preloaded-adapter-source local --max-active-adapters 8 --adapter-cycle-time-s 3
    --adapter-memory-fraction 0.2 --cuda-memory-fraction 0.99 --memory-wiggle-room 0.8 --sharded true
    --num-shard 2 --dtype bfloat16 --prefix-caching true --max-concurrent-requests 10 --max-best-of 3
    --max-stop-sequences 10 --max-input-length 4095 --max-total-tokens 4096 --max-batch-prefill-tokens 65536
    --max-batch-total-tokens 65536 --validation-workers 4 --hostname ::1 -p 80 --huggingface-hub-cache /data
    --trust-remote-code --download-only --json-output --cors-allow-origin http://a.test
    --cors-allow-method GET --cors-allow-header x-a --cors-expose-header x-b --cors-allow-credentials true
    --watermark-gamma 0.25 --watermark-delta 1 --predibase-api-token secret --otlp-endpoint a:4317 -e
"""
LORAX_INTERNALS = [
    "--backend flashinfer",
    "--compile-batch-size 1",
    "--chunked-prefill false",
    "--eager-prefill true",
    "--waiting-served-ratio 1.2",
    "--max-waiting-tokens 20",
    "--shard-uds-path /x",
    "--master-addr a",
    "--master-port 1",
    "--disable-custom-kernels",
    "--disable-sgmv",
    "--ngrok-authtoken secret",
    "--ngrok-edge secret",
]


def parse(line):
    return build_command().main(shlex.split(line), standalone_mode=False)


@pytest.fixture(autouse=True)
def no_flags_in_the_environment(monkeypatch):
    for parameter in build_command().params:
        monkeypatch.delenv(parameter.name.upper(), raising=False)


def test_a_lorax_command_line_is_accepted_without_notices():
    flags = parse(LORAX_WORKING_FLAGS)
    check_flags(flags)
    assert flag_notices(flags) == []
    assert (flags.server.port, flags.adapters.preloaded_adapter_ids) == (80, ["a,b", "c"])


def test_the_environment_sets_flags_and_the_command_line_wins(monkeypatch):
    variables = {
        "MODEL_ID": "a/b",
        "PORT": "80",
        "JSON_OUTPUT": "true",
        "COMPILE": "false",
        "ENV": "production",
    }
    for name, value in {**variables, "SHARDED": "true", "CORS_ALLOW_METHOD": "GET,PUT"}.items():
        monkeypatch.setenv(name, value)
    flags = parse("--port 81")
    assert (flags.model.model_id, flags.server.port, flags.telemetry.json_output, flags.server.env) == (
        "a/b",
        81,
        True,
        False,
    )
    assert (flags.model.execution.sharded, flags.cors.cors_allow_method) == ("true", ["GET,PUT"])
    assert flag_notices(flags) == []


@pytest.mark.parametrize("line", LORAX_INTERNALS)
def test_a_flag_with_no_effect_says_so_without_its_value(line):
    flags = parse(line)
    check_flags(flags)
    [notice] = flag_notices(flags)
    assert notice.startswith(f"{line.split()[0]} has no effect. ")
    assert "secret" not in notice


@pytest.mark.parametrize(
    "line",
    [
        "--ngrok",
        "--otlp-endpoint http://a:4318/v1/traces",
        "--otlp-endpoint https://user:secret@a",
        "--otlp-endpoint a:port",
        "--otlp-endpoint ftp://a",
        "--merge-adapter-weights --dynamic-adapters true",
        "--adapter-memory 1GiB --adapter-memory-fraction 0.1",
        "--adapter-root /no/such/folder",
        "--adapter-names /no/such/file",
        "--admin-key ''",
        "--api-key ''",
        "--api-key a --api-key ' '",
        "--adapter-bucket '*'",
        "--compile --eager",
        "--nnodes 2",
        "--nnodes 2 --node-rank 2",
        "--nnodes 2 --master-addr a --node-secret short",
        "--sharded false --num-shard 2",
        "--max-input-length 8 --max-total-tokens 8",
        "--max-total-tokens 64 --max-batch-total-tokens 32",
        "--cors-allow-credentials true",
        "--max-active-adapters 1 --preloaded-adapter-ids a --preloaded-adapter-ids b",
        "--tokenizer-config-path /no/such/file",
        "--weights-cache-override /no/such/folder",
    ],
)
def test_refusals_name_their_flags(line):
    with pytest.raises(LaunchError) as refusal:
        check_flags(parse(f"--adapter-id a {line}"))
    assert all(word in str(refusal.value) for word in line.split() if word.startswith("--"))


@pytest.mark.parametrize(
    "line",
    [
        "--port 70000",
        "--num-shard 0",
        "--dtype int8",
        "--watermark-gamma nan",
        "--adapter-disk lots",
        "--adapter-disk=-1",
    ],
)
def test_values_out_of_range_are_refused(line):
    with pytest.raises(typer.BadParameter):
        parse(line)


@pytest.mark.parametrize(
    ("line", "environment", "count"),
    [
        ("", {}, 1),
        ("", {"CUDA_VISIBLE_DEVICES": "0,1", "NVIDIA_VISIBLE_DEVICES": "0,1,2"}, 2),
        ("", {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "0,1,2"}, 1),
        ("--sharded true", {"NVIDIA_VISIBLE_DEVICES": "0,1,2"}, 3),
        ("--sharded false", {"CUDA_VISIBLE_DEVICES": "0,1"}, 1),
        ("--num-shard 4", {"CUDA_VISIBLE_DEVICES": "0,1"}, 4),
    ],
)
def test_shard_count(line, environment, count):
    assert shard_count(parse(line).model.execution, environment) == count


def test_sizes_take_units(monkeypatch):
    monkeypatch.setenv("ADAPTER_DISK", "2GB")
    flags = parse("--adapter-memory 950MiB --adapter-host-memory 0")
    assert (
        flags.adapters.memory.adapter_memory,
        flags.adapters.memory.adapter_host_memory,
        flags.adapters.store.adapter_disk,
    ) == (
        950 * 2**20,
        0,
        2 * 10**9,
    )


def test_merging_needs_an_adapter_and_says_what_it_does():
    with pytest.raises(LaunchError, match="--adapter-id"):
        check_flags(parse("--merge-adapter-weights"))
    [notice] = flag_notices(parse("--merge-adapter-weights --adapter-id a"))
    assert "stays separate" in notice


def test_sharded_needs_two_shards():
    with pytest.raises(LaunchError, match="--num-shard"):
        shard_count(parse("--sharded true").model.execution, {})


def test_a_containers_hostname_means_all_addresses(monkeypatch):
    monkeypatch.setenv("HOSTNAME", "pod-7")
    assert listen_address(parse("").server) == "0.0.0.0"


@pytest.mark.parametrize(("name", "address"), [("localhost", "127.0.0.1"), ("::1", "::1")])
def test_a_loopback_hostname_means_loopback_only(monkeypatch, name, address):
    assert listen_address(parse(f"--hostname {name}").server) == address
    monkeypatch.setenv("HOSTNAME", name)
    assert listen_address(parse("").server) == address


def test_another_hostname_means_its_address_or_is_refused(monkeypatch):
    def resolve(name, *_, **__):
        if name != "inside":
            raise socket.gaierror
        return [
            (socket.AF_INET6, 1, 6, "", ("fd00::7", 0, 0, 0)),
            (socket.AF_INET, 1, 6, "", ("10.0.0.7", 0)),
        ]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    assert listen_address(parse("--hostname inside").server) == "10.0.0.7"
    with pytest.raises(LaunchError, match="--hostname 'localhots'"):
        listen_address(parse("--hostname localhots").server)


@pytest.mark.parametrize("value", ["", " ", "a\n\nb"])
def test_an_empty_key_in_the_environment_is_refused(monkeypatch, value):
    monkeypatch.setenv("API_KEY", value)
    with pytest.raises(LaunchError, match="API_KEY is empty"):
        check_flags(parse(""))
    check_flags(parse("--api-key a"))


def test_a_passphrase_in_the_environment_is_one_key(monkeypatch):
    monkeypatch.setenv("API_KEY", "correct horse\nbattery\n")
    monkeypatch.setenv("ADAPTER_ROOT", "/my adapters:/more")
    flags = parse("")
    assert flags.server.api_key == ["correct horse", "battery"]
    assert flags.adapters.store.adapter_root == [Path("/my adapters"), Path("/more")]


def test_a_revision_may_be_given_once():
    assert ModelName.parse("org/model@v1", None, "hub") == ModelName.parse("org/model", "v1", "hub")
    with pytest.raises(LaunchError, match="--revision"):
        ModelName.parse("org/model@v1", "v2", "hub")


def test_overrides_change_a_view_of_the_model_and_not_the_model(tmp_path):
    model, weights = tmp_path / "model", tmp_path / "weights"
    config = json.dumps({"max_position_embeddings": 64, "rope_parameters": {"rope_theta": 5e5}})
    for file, text in {
        model / "config.json": config,
        model / "a.safetensors": "",
        weights / "b.safetensors": "",
    }.items():
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
    flags = parse(f"--weights-cache-override {weights}")
    view = ModelOverrides.read(flags.model, {"ROPE_SCALING": "linear", "ROPE_FACTOR": "2"}).apply(
        model, tmp_path / "view"
    )
    assert sorted(file.name for file in view.iterdir()) == ["b.safetensors", "config.json"]
    assert json.loads((view / "config.json").read_text()) == {
        "max_position_embeddings": 128,
        "rope_scaling": {"rope_theta": 5e5, "rope_type": "linear", "factor": 2},
    }
    assert (model / "config.json").read_text() == config


@pytest.mark.parametrize(
    "environment", [{"ROPE_SCALING": "linear"}, {"ROPE_SCALING": "x", "ROPE_FACTOR": "2"}]
)
def test_rope_scaling_needs_a_kind_and_a_factor(environment):
    with pytest.raises(LaunchError, match="ROPE_FACTOR"):
        ModelOverrides.read(parse("").model, environment)


def test_markup_and_escapes_in_a_message_stay_text(capsys):
    ConsoleHandler(json_output=False).emit(logging.makeLogRecord({"msg": "[/bold] :smile: \x1b[2J"}))
    assert capsys.readouterr().err == "[/bold] :smile: \\x1b[2J\n"


def test_text_that_a_message_quotes_cannot_start_a_line(capsys):
    ConsoleHandler(json_output=False).emit(logging.makeLogRecord({"msg": "a\nerror: b\rc\u2028d"}))
    assert capsys.readouterr().err.splitlines() == ["a", "  error: b\\rc\\u2028d"]


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("a:1", "http://a:1"),
        ("a", "http://a:4317"),
        ("HTTPS://a/", "https://a:443"),
        ("[::1]:2", "http://[::1]:2"),
    ],
)
def test_a_collectors_address_gets_a_scheme_and_a_port(given, url):
    assert collector_url(parse(f"--otlp-endpoint {given}").telemetry) == url


def test_the_flags_page_is_current():
    page = Path(__file__).parents[2] / "docs/reference/flags.md"
    assert page.read_text() == flag_docs.render(), "Run `make docs`."


def test_neither_the_launcher_nor_the_store_imports_torch_boto3_or_tracing():
    code = "import sys, graft_launcher.cli, graft_store.service; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "boto3", "botocore", "opentelemetry"} & set(modules)
