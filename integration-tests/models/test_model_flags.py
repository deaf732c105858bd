"""Flags and variables that change the model or the front end take effect in the real server."""

import json

import pytest
import requests
import torch
from transformers import AutoModelForCausalLM

from harness.checkpoints import write_model
from harness.server import serve

ORIGIN = "http://app.test"
CONTEXT = 64


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    for name in ("model", "weights"):
        write_model(root / name, "llama", max_position_embeddings=CONTEXT)
    (root / "model/model.safetensors").write_bytes(b"Not to be read.")
    (root / "other_config.json").write_text(json.dumps({"chat_template": "{{ raise_exception('other') }}"}))
    return root


@pytest.fixture(scope="module")
def server(files):
    flags = [
        "--weights-cache-override",
        files / "weights",
        "--tokenizer-config-path",
        files / "other_config.json",
    ]
    flags += ["--cors-allow-origin", ORIGIN, "--cors-allow-credentials", "true", "--backend", "flashinfer"]
    environment = {"ROPE_SCALING": "linear", "ROPE_FACTOR": 2, "MAX_BEST_OF": 5, "DTYPE": "float32"}
    with serve(files / "model", *flags, env=environment) as server:
        yield server


def test_other_weights_with_scaled_rope_match_transformers_beyond_the_old_context(server, files):
    prompt = server.generate("Hello there. " * 40, truncate=100, max_new_tokens=1, decoder_input_details=True)
    tokens = prompt["details"]["prefill"]
    assert len(tokens) > CONTEXT
    rope = json.loads((files / "weights/config.json").read_text())["rope_parameters"]
    model = AutoModelForCausalLM.from_pretrained(
        files / "weights", dtype=torch.float32, rope_parameters={**rope, "rope_type": "linear", "factor": 2.0}
    )
    ids = torch.tensor([token["id"] for token in tokens])
    expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]).flatten()
    assert [token["logprob"] for token in tokens[1:]] == pytest.approx(expected.tolist(), abs=1e-3)


def test_limits_come_from_the_environment_and_the_model(server):
    info = server.get("/info").json()
    assert (info["max_best_of"], info["max_input_length"], info["max_total_tokens"]) == (5, 127, 128)


def test_another_tokenizer_config_brings_its_chat_template(server):
    response = server.post(
        "/v1/chat/completions", {"model": "", "messages": [{"role": "user", "content": "Hi"}]}
    )
    assert response.status_code >= 400
    assert "other" in response.text


@pytest.mark.parametrize(("origin", "allowed"), [(ORIGIN, ORIGIN), ("http://elsewhere.test", None)])
def test_cors_allows_the_named_origin_only(server, origin, allowed):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    response = requests.options(f"{server.url}/generate", headers=headers, timeout=60)
    assert response.headers.get("Access-Control-Allow-Origin") == allowed


def test_the_start_up_log_has_the_summary_and_the_notices(server):
    assert "notice: --backend has no effect" in server.log()
    assert f"Kernels  {server.get('/info').json()['kernels']} on " in server.log()
