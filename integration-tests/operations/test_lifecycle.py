"""Starting, refusing to start, and every way of stopping."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness.checkpoints import write_model
from harness.mock_hub import mock_hub
from harness.server import GRAFT, is_running, launch, refusal, serve, wait_until

LONG_ANSWER = {"max_new_tokens": 200, "ignore_eos_token": True, "details": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, "llama")
    return folder


@pytest.fixture
def hub():
    with mock_hub() as hub:
        yield hub


class Parts:
    """A running server's processes and private folder, noted before it stops."""

    def __init__(self, server):
        self.processes = server.children()
        self.shards = [process for process in self.processes if "graft_server" in process.cmdline()]
        [path] = [word for word in self.shards[0].cmdline() if word.startswith("--uds-path=")]
        self.folder = Path(path.removeprefix("--uds-path=")).parent
        assert self.folder.stat().st_mode & 0o777 == 0o700

    def wait_until_gone(self):
        wait_until(lambda: not any(map(is_running, self.processes)), "every process to end")
        assert not self.folder.exists()


def hold_a_stream(server, parts):
    """Open a stream that cannot end before the first shard is resumed."""
    parts.shards[0].suspend()
    return server.post("/generate_stream", {"inputs": "Hello", "parameters": LONG_ANSWER}, stream=True)


def only_error(log):
    assert "Traceback" not in log
    [_, error] = log.split("error: ")
    assert len(error.splitlines()) <= 2
    return error


def test_sigterm_lets_running_requests_finish(model):
    with serve(model, cold=True) as server:
        parts = Parts(server)
        stream = hold_a_stream(server, parts)
        server.process.terminate()
        wait_until(lambda: "Stopping once" in server.log(), "the drain to begin")
        parts.shards[0].resume()
        events = [json.loads(line[5:]) for line in stream.iter_lines() if line.startswith(b"data:")]
        assert events[-1]["details"]["generated_tokens"] == LONG_ANSWER["max_new_tokens"]
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()
        parts.wait_until_gone()


def test_a_second_ctrl_c_does_not_wait_for_requests(model):
    with serve(model, cold=True) as server:
        parts = Parts(server)
        with hold_a_stream(server, parts):
            server.process.send_signal(signal.SIGINT)
            wait_until(lambda: "Stopping once" in server.log(), "the drain to begin")
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(60) == 0
        parts.wait_until_gone()


def test_sharded_servers_share_a_machine_and_leave_nothing_when_killed(model, tmp_path):
    too_long_for_sockets = tmp_path / ("x" * 100)
    too_long_for_sockets.mkdir()
    with (
        launch(model, "--num-shard", 2, cold=True) as first,
        launch(model, "--num-shard", 2, env={"TMPDIR": too_long_for_sockets}) as second,
    ):
        first.wait_until_ready()
        second.wait_until_ready()
        answer = first.generate("Hello", max_new_tokens=4)

        parts = Parts(first)
        if sys.platform == "linux":  # Elsewhere a process must be running to notice.
            parts.shards[0].suspend()
        first.process.kill()
        parts.wait_until_gone()
        assert second.generate("Hello", max_new_tokens=4) == answer


def test_a_signal_ends_a_download(model, hub, tmp_path):
    repository = hub.publish("org/model", model)
    repository.may_download.clear()
    with launch("org/model", env=hub.environment(tmp_path)) as server:
        wait_until(repository.download_began.is_set, "the download", seconds=300)
        parts = Parts(server)
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()
        parts.wait_until_gone()


def test_a_port_in_use_and_contradictory_flags_are_refused_before_any_download(model, hub, tmp_path):
    repository = hub.publish("org/model", model)
    environment = hub.environment(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is already in use" in only_error(
            refusal("org/model", "--port", port, env=environment)
        )
    assert "--num-shard 2" in only_error(
        refusal("org/model", "--sharded", "false", "--num-shard", 2, env=environment)
    )
    assert repository.listings == 0


def test_a_model_that_does_not_exist_is_refused(hub, tmp_path):
    assert "'org/missing'" in only_error(refusal("org/missing", env=hub.environment(tmp_path)))


def test_an_unknown_family_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    files = {"config.json": b'{"model_type": "t5"}', "model.safetensors": b"weights"}
    repository = hub.publish("org/model", files)
    assert "t5" in only_error(refusal("org/model", env=hub.environment(tmp_path)))
    assert repository.downloads == ["config.json"]


def test_a_clone_without_its_large_files_is_refused_with_the_cause(model, tmp_path):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"
    (tmp_path / "model.safetensors").write_text(pointer)
    assert "Git LFS pointer" in only_error(refusal(tmp_path))


def test_a_missing_preloaded_adapter_stops_the_start(model):
    log = refusal(model, "--adapter-source", "local", "--preloaded-adapter-ids", "/no/such/adapter")
    assert "'/no/such/adapter' was not found" in only_error(log)


def test_env_reports_the_machine_and_no_secret():
    secrets = dict.fromkeys(["HF_TOKEN", "PREDIBASE_API_TOKEN", "REQUEST_LOGGER_URL"], "s3cret")
    report = subprocess.check_output([GRAFT, "--env"], env={**os.environ, **secrets}, text=True).lower()
    assert all(word in report for word in ("graft: 0.", "torch", "cpu"))
    assert "s3cret" not in report
    assert "traceback" not in report


def test_a_dry_run_plans_for_a_stated_gpu_from_the_config_alone(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    config = {"model_type": "llama", "max_position_embeddings": 8192, "dtype": "bfloat16", **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = [GRAFT, "--model-id", tmp_path, "--dry-run", "--device-memory"]

    printed = subprocess.run([*command, "24GiB"], capture_output=True, text=True, check=True).stdout
    assert "8,030.0M parameters" in printed and "Weights   15.0 GiB in bfloat16" in printed
    assert "30 of rank 16 on every projection in 16 bits, at 80 MiB each" in printed

    refused = subprocess.run([*command, "12GiB"], capture_output=True, text=True)
    assert refused.returncode == 1
    assert (
        "12.0 GiB is free: weights 15.0 GiB" in only_error(refused.stderr) and "--num-shard" in refused.stderr
    )
