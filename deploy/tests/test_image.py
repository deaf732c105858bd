"""The container image. `make test-docker` builds it first."""

import json
import os
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from harness import chart
from harness.checkpoints import write_model
from harness.containers import docker, image, leave_as_lorax, run_image
from harness.replies import stream
from harness.server import wait_until

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
PIRATE = {"adapter_id": "/adapters/pirate", "adapter_source": "local", "max_new_tokens": 8}
ADAPTERS = f"--volume={ROOT}/examples/adapters:/adapters:ro"
# A user that the image does not know, with a new volume.
LOCKED_DOWN = [
    *("--user=4321:4321", "--read-only", "--tmpfs=/tmp", "--volume=/data"),
    *("--cap-drop=ALL", "--security-opt=no-new-privileges"),
]


def test_the_command_for_lorax_serves_from_its_volume_and_stops_cleanly(tmp_path):
    weights = Path(hf_hub_download(MODEL, "model.safetensors"))
    (blob,) = leave_as_lorax(tmp_path, MODEL, weights.parent.name, [weights]).glob("blobs/*")
    written = blob.stat().st_mtime_ns
    with run_image([f"--volume={tmp_path}:/data", ADAPTERS], ["--model-id", MODEL]) as server:
        try:
            server.wait_until_ready()
            assert "Arrr" in server.generate(PROMPT, **PIRATE)["generated_text"]
            assert server.get("/info").json()["kernels"].startswith("cpu-")
        finally:  # Otherwise only root could remove what it wrote.
            docker("exec", server.id, "chown", "-R", os.getuid(), "/data")

        tokens = stream(server, "Once", max_new_tokens=300, ignore_eos_token=True)
        next(tokens)
        docker("stop", "--time=100", server.id)
        assert len([each["token"] for each in tokens]) == 299
        assert server.state()["ExitCode"] == 0

    large = [file for file in tmp_path.rglob("*") if file.lstat().st_size >= weights.stat().st_size]
    assert (large, blob.stat().st_mtime_ns) == ([blob], written)


def test_the_charts_pod_downloads_and_serves_on_two_shards_without_root():
    args = [{"name": "--model-id", "value": MODEL}, {"name": "--num-shard", "value": 2}]
    spec = chart.container(chart.render({"deployment": {"args": args}}))
    variables = [f"--env={each['name']}={each['value']}" for each in spec["env"]]
    with run_image(
        [*LOCKED_DOWN, ADAPTERS, *variables], spec["args"], spec["ports"][0]["containerPort"]
    ) as server:
        server.wait_until_ready()
        assert "Arrr" in server.generate(PROMPT, **PIRATE)["generated_text"]
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert server.get(spec[probe]["httpGet"]["path"]).status_code == 200
        docker("exec", server.id, spec["lifecycle"]["preStop"]["exec"]["command"][0], "0")


def test_the_health_check_follows_the_port_flag_and_fails_without_shards(tmp_path):
    write_model(tmp_path, "llama")
    options = [f"--volume={tmp_path}:/model:ro", "--env=API_KEY=secret"]
    with run_image(options, ["--model-id=/model", "--port=9000", "--recovery-timeout-s=0"], 9000) as server:
        server.wait_until_ready()
        (tmp_path / "model.safetensors").unlink()
        shards = "p for p in psutil.process_iter(['cmdline']) if 'graft_server' in p.info['cmdline']"
        docker("exec", server.id, "python", "-c", f"import psutil; next({shards}).kill()")
        wait_until(lambda: server.get("/health").status_code != 200, "/health to fail")
        with pytest.raises(AssertionError, match="/health answers"):
            docker("exec", server.id, "graft-health")


def test_a_stop_during_the_start_is_clean_and_the_default_log_is_json(tmp_path):
    write_model(tmp_path, "llama")
    with run_image([f"--volume={tmp_path}:/model:ro", "--env=MODEL_ID=/model"], []) as server:
        wait_until(lambda: "Starting /model" in server.log(), "the launcher to start")
        docker("stop", "--time=100", server.id)
        assert server.state()["ExitCode"] == 0
        assert all(json.loads(line) for line in server.log().splitlines())


@pytest.mark.skipif(os.environ.get("TORCH_BACKEND") == "cpu", reason="this build of torch has no Triton")
def test_triton_compiles_into_the_volume_without_root():
    scripts = [f"--volume={ROOT}/deploy/tests:/tests:ro", f"--volume={ROOT}/server/tests/gpu:/gpu:ro"]
    python = ["--env=PYTHONPATH=/gpu", "--entrypoint=python", image(), "/tests/compile_with_triton.py"]
    cached = docker("run", "--rm", *LOCKED_DOWN, *scripts, *python).split()
    for ending in (".so", ".cubin"):
        assert any(file.startswith("/data/") and file.endswith(ending) for file in cached)
