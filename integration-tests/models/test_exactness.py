"""Through the real server, log-probabilities are those of transformers with PEFT."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import lorax
from harness.adapter_kinds import KINDS
from harness.checkpoints import SERVED_FAMILIES, every_projection, write_adapter, write_model
from harness.expected import assert_details_agree, reference_model
from harness.server import serve

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "The harbour pilot climbed the ladder, shook the rain from her coat, and said FG #1"


def details(server, prompt, adapter):
    named = {"adapter_id": str(adapter), "adapter_source": "local"} if adapter else {}
    reply = server.generate(
        prompt, max_new_tokens=8, ignore_eos_token=True, decoder_input_details=True, **named
    )
    return reply["details"]


def all_at_once(server, adapters):
    with ThreadPoolExecutor(len(adapters)) as pool:
        return list(pool.map(lambda adapter: details(server, PROMPT, adapter), adapters))


def assert_all_agree(model, adapters, replies, vocab_sizes=None):
    for adapter, reply in zip(adapters, replies, strict=True):
        assert_details_agree(reference_model(model, adapter, (vocab_sizes or {}).get(adapter)), reply)
    assert replies[0]["prefill"] != replies[1]["prefill"]


@pytest.mark.parametrize("shards", [1, 2, 4])
@pytest.mark.parametrize("family", SERVED_FAMILIES)
def test_tiny_models_with_every_kind_of_adapter_in_one_batch(tmp_path, family, shards):
    model = write_model(tmp_path / "model", family)
    kinds = {"every projection": {"r": 7, **every_projection(family)}} | KINDS.get(family, {})
    vocab_sizes = {
        write_adapter(tmp_path / kind, model, **each): each.get("vocab_size") for kind, each in kinds.items()
    }
    adapters = [None, *vocab_sizes]
    with serve(model, "--dtype", "float32", "--num-shard", shards, "--max-step-tokens", 50) as server:
        replies = all_at_once(server, adapters)
    assert_all_agree(model, adapters, replies, vocab_sizes)


def test_the_reference_back_end(tmp_path):
    model = write_model(tmp_path / "model", "mixtral")
    adapters = [None, write_adapter(tmp_path / "all", model, **every_projection("mixtral"))]
    with serve(model, "--dtype", "float32", "--num-shard", 2, "--kernels", "reference") as server:
        assert server.get("/info").json()["kernels"] == "reference"
        assert_all_agree(model, adapters, all_at_once(server, adapters))


def test_real_smollm(smollm, tmp_path):
    adapters = [None, write_adapter(tmp_path, SMOLLM, r=16, spread=0.01)]
    assert smollm.get("/info").json()["kernels"].startswith("cpu-")
    assert_all_agree(SMOLLM, adapters, all_at_once(smollm, adapters))


def test_real_granite_moe(tmp_path):
    adapters = [
        None,
        write_adapter(tmp_path, GRANITE_MOE, r=2, spread=0.01, **every_projection("granitemoe")),
    ]
    with serve(GRANITE_MOE, "--dtype", "float32") as server:
        replies = all_at_once(server, adapters)
    assert_all_agree(GRANITE_MOE, adapters, replies)


def test_a_long_prompt_after_a_short_one_on_four_shards_of_mixtral(tmp_path):
    model = write_model(tmp_path, "mixtral")
    flags = (
        "--num-shard 4 --sharded true --max-input-length 4095 --max-total-tokens 4096 "
        "--max-batch-prefill-tokens 65536 --waiting-served-ratio 1.2 --max-waiting-tokens 20 "
        "--max-stop-sequences 10 --cuda-memory-fraction 0.99 --dtype float32"
    )
    reference = reference_model(model)
    with serve(model, *flags.split()) as server:
        # The last prompt sends nearly all its tokens to the same experts, and none to the others.
        for prompt, length in [("Hello", 6), ((PROMPT * 30)[:1730], 1731), ("a" * 1730, 1731)]:
            client = lorax.Client(server.url)
            plain = client.generate(prompt, max_new_tokens=20, stop_sequences=["\n\n"])
            scored = client.generate(
                prompt, max_new_tokens=20, stop_sequences=["\n\n"], decoder_input_details=True
            )
            assert plain.details.prompt_tokens == length
            assert plain.details.tokens == scored.details.tokens
            assert_details_agree(reference, scored.details.model_dump())
