"""Through the real server: what the launcher and the router must get right for more families and formats."""

import pytest

from harness.checkpoints import LENGTH_DEPENDENT, write_adapter, write_model
from harness.expected import assert_details_agree, decoded_with_cache, distributions, reference_model
from harness.quantized import write_twin
from harness.s3_server import s3_server
from harness.server import serve

GPT2 = "openai-community/gpt2"
PROMPT = "The harbour pilot climbed the ladder, shook the rain from her coat, and said"
GREEDY = {"max_new_tokens": 8, "ignore_eos_token": True}


def details(server, adapter=None, prompt=PROMPT):
    named = {"adapter_id": str(adapter), "adapter_source": "local"} if adapter else {}
    return server.generate(prompt, decoder_input_details=True, **GREEDY, **named)["details"]


def test_real_gpt2(tmp_path):
    adapter = write_adapter(tmp_path, GPT2, r=8, spread=0.01, fan_in_fan_out=True)
    with serve(GPT2) as server:
        replies = {each: details(server, each) for each in (None, adapter)}
    for each, reply in replies.items():
        assert_details_agree(reference_model(GPT2, each), reply)
    assert replies[None]["prefill"] != replies[adapter]["prefill"]


def test_gemma_2_from_s3_keeps_its_window_and_soft_caps_on_two_shards_of_the_fallback(tmp_path):
    """The reference back end is what a GPU too old for Triton gets. The base is quantized as for QLoRA."""
    model = write_model(tmp_path / "model", "gemma2")
    twin = write_twin(tmp_path / "twin", model, "bitsandbytes-nf4")
    adapter = write_adapter(tmp_path / "adapter", twin)
    flags = "--source s3 --num-shard 2 --kernels reference --quantize bitsandbytes-nf4 --max-step-tokens 30"
    with s3_server() as s3:
        s3.upload("models/gemma", model)
        cache = ["--huggingface-hub-cache", tmp_path / "cache"]
        with serve("models/gemma", *flags.split(), *cache, env=s3.environment()) as server:
            assert_details_agree(reference_model(twin, adapter), details(server, adapter))


def test_a_cached_prefix_is_not_reused_under_another_regime_of_rope(tmp_path):
    model = write_model(tmp_path, **LENGTH_DEPENDENT["dynamic"])
    with serve(model, "--max-total-tokens", 200, "--max-input-length", 150) as server:
        for length in (35, 70, 60, 70, 36):
            # Scoring a prompt skips the cache, so that comes second.
            tokens = server.generate(PROMPT[:length], details=True, **GREEDY)["details"]["tokens"]
            prompt = [token["id"] for token in details(server, prompt=PROMPT[:length])["prefill"]]
            ids = [token["id"] for token in tokens]
            expected = distributions(decoded_with_cache(model, len(prompt)), prompt + ids[:-1])[-len(ids) :]
            assert [token["logprob"] for token in tokens] == pytest.approx(
                expected.amax(-1).tolist(), abs=1e-3
            )
