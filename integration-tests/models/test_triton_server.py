"""The whole server on the Triton back end, under Triton's interpreter."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.checkpoints import byte_tokenizer, every_projection, write_adapter, write_model
from harness.expected import assert_details_agree, distributions, reference_model
from harness.replies import metric
from harness.server import serve

pytest.importorskip("triton")
FLAGS = ("--kernels", "triton", "--dtype", "float32", "--compile", "--compile-max-batch-size", 4)
SELF_TESTED = {"TRITON_INTERPRET": "1"}
# The self-test takes the interpreter several seconds in each shard, so only one server runs it.
INTERPRETED = SELF_TESTED | {"SKIP_TRITON_SELF_TEST": "1"}
PROMPT = "The harbour pilot climbed the ladder, shook the rain from her coat, and said FG #1"


def details(server, prompt, adapter=None, new_tokens=3):
    named = {"adapter_id": str(adapter), "adapter_source": "local"} if adapter else {}
    settings = {"max_new_tokens": new_tokens, "ignore_eos_token": True, "decoder_input_details": True}
    return server.generate(prompt, **settings, **named)["details"]


@pytest.mark.parametrize(("family", "env"), [("mistral", SELF_TESTED), ("mixtral", INTERPRETED)])
def test_mixed_adapters(tmp_path, family, env):
    model = write_model(tmp_path / "model", family)
    adapters = [
        None,
        write_adapter(tmp_path / "all", model, **every_projection(family)),
        write_adapter(tmp_path / "wide", model, r=20, target_modules=["k_proj"]),
    ]
    with serve(model, *FLAGS, "--max-total-tokens", 128, env=env) as server:
        info = server.get("/info").json()
        # The pool was sized after a measurement with one block.
        assert (info["kernels"], info["notices"], info["max_batch_total_tokens"]) == (
            "triton",
            [],
            128 * 1024,
        )
        with ThreadPoolExecutor(len(adapters)) as pool:
            replies = list(pool.map(lambda adapter: details(server, PROMPT, adapter), adapters))
    for adapter, reply in zip(adapters, replies, strict=True):
        assert_details_agree(reference_model(model, adapter), reply)


def test_a_device_error_with_two_steps_in_flight_changes_no_token(tmp_path):
    model = write_model(tmp_path / "model", "mistral")
    adapter = write_adapter(tmp_path / "adapter", model)
    with serve(model, *FLAGS, "--max-total-tokens", 32, env=INTERPRETED | {"FAULTS": tmp_path}) as server:
        (tmp_path / "rank 0").write_text(json.dumps({"fault": "device error", "after": 6}))
        reply = details(server, "Hello", adapter, 4)
        assert metric(server, "graft_shard_restarts") == 1
    assert_details_agree(reference_model(model, adapter), reply)


def test_a_long_prompt_after_a_short_one_on_four_shards_of_mixtral(tmp_path):
    model = write_model(tmp_path / "model", "mixtral")
    adapter = write_adapter(tmp_path / "all", model, **every_projection("mixtral"))
    prompt = (PROMPT * 30)[:1730]
    limits = ("--max-total-tokens", 1792, "--max-batch-prefill-tokens", 65536, "--max-step-tokens", 1792)
    with serve(model, *FLAGS, *limits, "--num-shard", 4, env=INTERPRETED) as server:
        short = details(server, "Hello", adapter, 2)
        long = server.generate(prompt, max_new_tokens=2, details=True)["details"]
    assert_details_agree(reference_model(model, adapter), short)
    # Scoring the prompt would take the interpreter minutes.
    assert long["prompt_tokens"] == 1731
    tokens = [token["id"] for token in long["tokens"]]
    expected = distributions(reference_model(model), byte_tokenizer().encode(prompt) + tokens)[1730:-1].max(1)
    assert tokens == expected.indices.tolist()
    assert [token["logprob"] for token in long["tokens"]] == pytest.approx(expected.values.tolist(), abs=1e-3)
