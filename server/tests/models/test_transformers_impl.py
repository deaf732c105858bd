"""Decoders on transformers' own code equal PEFT, or are refused by name."""

import functools
import gc
import json
import weakref
from pathlib import Path

import pytest
import torch
from benchmarks.families import tiny_model
from benchmarks.families.verdict import judge
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from graft_common.errors import RefusalError
from graft_server.distributed.parallel_state import ParallelState
from graft_server.models.config import read_config
from graft_server.models.factory import new_model
from graft_server.worker.step import Step
from harness.adapter_kinds import KINDS
from harness.checkpoints import LENGTH_DEPENDENT, every_projection, write_adapter, write_model
from harness.driver import Driver, Generation, random_tokens
from harness.expected import decoded_with_cache, reference_model
from harness.quantized import FIXTURES, write_twin
from harness.remote_code import write_remote_model


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The folder of any family's tiny model."""
    return functools.cache(lambda family: tiny_model.write_model(tmp_path_factory.mktemp(family), family))


def assert_agree(driver, adapter, adapted, base, **options):
    """A request with the adapter, beside one without."""
    batch = [Generation(random_tokens(30), driver.install(adapter)), Generation(random_tokens(21, seed=1))]
    for generation, reference in zip(driver.generate(batch, 3, chunk=13), (adapted, base), strict=True):
        generation.assert_agrees(reference, **options)


@pytest.mark.parametrize(
    ("family", "way", "because"),
    [
        ("dbrx", "paged", ""),
        # Soft caps and windows; sinks; values narrower than keys; transposed experts; a scale on the logits.
        *[(each, "paged", "") for each in ("vaultgemma", "granite_swa", "minicpm3", "aria_text", "cohere2")],
        # Its linear layers are of a class of its own, and these are fused in files.
        *[(each, "paged", "") for each in ("falcon", "sarvam_moe")],
        ("bloom", "own cache", "AttentionInterface"),
        ("llama4_text", "own cache", "neither causal nor a sliding window"),
        # Only the warm-up shows that it ignores the positions that it is given.
        ("bart", "own cache", "in chunks differs"),
        ("bamba", "own cache", "not just keys and values"),
        ("mamba", "own cache for decode", "not just keys and values"),
        ("openai-gpt", "no cache", "not just keys and values"),
    ],
)
def test_a_sample_of_families_agrees_with_peft(family, way, because):
    result = judge(family).transformers
    assert (result.outcome, result.way) == ("served", way), result
    assert because in result.note


@pytest.mark.parametrize("family", KINDS)
def test_every_kind_of_adapter_agrees_with_peft_or_is_refused(tiny, tmp_path, subtests, family):
    driver, batch = Driver(tiny(family), model_impl="transformers"), {}
    for kind, config in KINDS[family].items():
        folder = write_adapter(tmp_path / kind, tiny(family), **config)
        if kind == "saved norms":
            with pytest.raises(RefusalError, match=r"model\.layers\.0\.input_layernorm"):
                driver.install(folder)
            continue
        last = config.get("vocab_size", 259) - 1
        prompt = [5, last, 200, *(token % last for token in random_tokens(14)), 40, 41, 9, 40, 41, 7]
        start = 20 * ("alora_invocation_tokens" in config)
        batch[kind] = Generation(prompt, driver.install(folder), adapter_start=start)
    driver.generate(list(batch.values()), new_tokens=2, chunk=11)
    for kind, generation in batch.items():
        with subtests.test(kind):
            vocab_size = KINDS[family][kind].get("vocab_size")
            generation.assert_agrees(reference_model(tiny(family), tmp_path / kind, vocab_size))


def test_an_embedding_that_scales_its_rows_scales_the_adapters_too(other, tmp_path):
    model = other("biogpt")
    adapted = tiny_model.write_adapter(
        tmp_path, tiny_model.load_model(model), target_modules=["embed_tokens"]
    )
    assert_agree(Driver(model, max_total_tokens=64), tmp_path, adapted, tiny_model.load_model(model))


@pytest.mark.parametrize(
    ("family", "adapter", "message"),
    [
        ("dbrx", {"target_parameters": ["mlp.w1"], "target_modules": []}, r"ffn\.experts\.mlp"),
        (
            "llama4_text",
            {"target_parameters": ["experts.down_proj"], "target_modules": []},
            r"feed_forward\.experts",
        ),
        # Mamba multiplies by this weight itself, and so would see the saved one under PEFT.
        ("mamba", {"target_modules": ["x_proj"], "modules_to_save": ["dt_proj"]}, "changes .*dt_proj"),
        # An added token would have no row in its second table.
        ("gemma4_text", {"target_modules": ["embed_tokens"]}, "changes embed_tokens"),
        (
            "mamba",
            {"target_modules": ["x_proj"], "alora_invocation_tokens": [4], "task_type": "CAUSAL_LM"},
            "Activated",
        ),
    ],
)
def test_an_adapter_that_the_kernels_would_miss_is_refused(other, tmp_path, family, adapter, message):
    tiny_model.write_adapter(tmp_path, tiny_model.load_model(other(family)), **adapter)
    with pytest.raises(RefusalError, match=message):
        Driver(other(family), model_impl="transformers").install(tmp_path)


@pytest.mark.parametrize("kind", LENGTH_DEPENDENT)
def test_each_request_has_the_rope_of_its_own_length(tmp_path, kind):
    model = write_model(tmp_path, **LENGTH_DEPENDENT[kind])
    driver = Driver(model, model_impl="transformers")
    batch = [Generation(random_tokens(length)) for length in (90, 9, 37, 41)]
    for generation in driver.generate(batch, new_tokens=7, chunk=16):
        generation.assert_agrees(decoded_with_cache(model, len(generation.prompt)))
    assert (driver.shard.rope_fixed_until, driver.shard.rope_has_two_regimes) == (40, kind == "longrope")


def test_what_begins_at_a_far_position_rules_paged_attention_out(tmp_path):
    # No layer has chunks, but those without RoPE scale their queries from position 200 on.
    layers = {"no_rope_layers": [0, 0], "layer_types": ["full_attention"] * 2, "num_hidden_layers": 2}
    model = tiny_model.write_model(tmp_path, "llama4_text", floor_scale=200, moe_layers=[], **layers)
    assert "length of its cache" in read_config(model).survey.unpageable_because


@pytest.mark.parametrize(
    ("name", "quantize"),
    [("gptq-4bit-act-order", ""), ("bitsandbytes-nf4-gpt2", ""), ("fp8-block", ""), ("experts", "eetq")],
)
def test_quantized_weights_stay_packed_and_agree_with_peft(tiny, tmp_path, name, quantize):
    model = tiny("qwen3_moe") if quantize else FIXTURES / name
    twin = write_twin(tmp_path / "twin", model, quantize)
    adapter = write_adapter(tmp_path / "adapter", twin, **every_projection(read_config(model).model_type))
    driver = Driver(model, model_impl="transformers", quantize=quantize)
    assert_agree(driver, adapter, reference_model(twin, adapter), reference_model(twin))
    assert driver.shard.weight_bytes < Driver(twin, model_impl="transformers").shard.weight_bytes


@pytest.mark.parametrize("family", ["olmoe", "bloom"])
def test_the_reference_kernels_agree_with_peft(other, tmp_path, family):
    model = other(family)
    adapted = tiny_model.write_adapter(tmp_path, tiny_model.load_model(model))
    driver = Driver(model, "reference")
    assert driver.shard.model.is_paged == (family == "olmoe")
    assert_agree(driver, tmp_path, adapted, tiny_model.load_model(model))


def test_a_multimodal_checkpoint_serves_its_text(tiny, tmp_path):
    model = tiny("mistral3")
    adapter = write_adapter(tmp_path, model)
    driver = Driver(model, model_impl="transformers")
    assert_agree(driver, adapter, reference_model(model, adapter), reference_model(model))


@pytest.mark.parametrize(
    ("architecture", "way"),
    [("TupleCacheLMHeadModel", "own cache for decode"), ("LegacyCacheForCausalLM", "own cache")],
)
def test_remote_code_for_transformers_4_runs_only_if_trusted(tmp_path, architecture, way):
    model, adapter = tmp_path / "model", tmp_path / "adapter"
    adapted = tiny_model.write_adapter(adapter, write_remote_model(model, architecture))
    base = write_remote_model(model, architecture)
    stated = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(stated | {"bf16": True, "use_dynamic_ntk": True}))
    driver = Driver(model, trust_remote_code=True)
    assert (driver.shard.model.way, driver.shard.spec.max_positions) == (way, 256)
    assert_agree(driver, adapter, adapted, base)

    (model / "modeling_old.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(RefusalError, match="--trust-remote-code"):
        read_config(model)
    assert not (tmp_path / "ran").exists()


def test_a_dropped_request_frees_its_cache(other):
    driver = Driver(other("bloom"), state_slots=0)
    assert (driver.shard.plan.state_slots, driver.shard.copies_states) == (256, False)
    driver.generate([Generation(random_tokens(9)), Generation(random_tokens(5))], new_tokens=2)
    caches = [weakref.ref(each.cache) for each in driver.shard.model._executor._sequences.values()]
    driver.shard.runner.run(Step(dropped_requests=[0]))
    gc.collect()
    assert [each() is None for each in caches] == [True, False]


def test_the_memory_plan_covers_transformers_own_cache(other):
    # Two layers' keys and values of 64 features, in float32, which the launcher counts in 16 bits or more.
    assert read_config(other("bloom")).spec.kv_shapes == {0: (1, 2 * 64 * 4 // 2)}
    # Two layers' 96 channels, each with a state of 8 and 4 inputs of the convolution.
    assert read_config(other("mamba")).spec.state_sizes == {0: pytest.approx(2 * 96 * (8 + 4), abs=8)}
    # Planned for paged attention in 16 bits.
    assert Driver(other("bart"), "reference", "bfloat16", blocks=256).shard.plan.kv_blocks == 128


def test_auto_takes_transformers_for_a_setting_that_the_native_family_refuses(tmp_path):
    model = write_model(tmp_path, "llama", hidden_act="mish")
    with pytest.raises(RefusalError, match="mish"):
        read_config(model, model_impl="native")
    driver = Driver(model)
    assert driver.shard.plan.model_impl == "transformers"
    assert any("mish" in notice for notice in driver.shard.notices)
    driver.generate([Generation(random_tokens(9))])[0].assert_agrees(reference_model(model))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("electra", {"is_decoder": False}, "is_decoder: false"),
        ("bart", {"is_encoder_decoder": True}, "is_encoder_decoder: true"),
        ("bloom", {"architectures": ["BloomForSequenceClassification"]}, "BloomForSequenceClassification"),
        ("bloom", {"model_type": "unheard_of"}, "'unheard_of' is not served"),
        ("bloom", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "ROPE_SCALING"),
        ("bloom", {"n_layer": 3}, r"lacks transformer\.h\.2"),
        ("cpmant", {}, "depend on later ones"),
        ("rwkv", {}, "changes a linear layer's weights"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_with_the_cause(other, tmp_path, family, settings, message):
    (tmp_path / "model.safetensors").symlink_to(other(family) / "model.safetensors")
    stated = json.loads((other(family) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stated | settings))
    with pytest.raises(RefusalError, match=message):
        Driver(tmp_path)


def test_the_flags_that_rule_transformers_out_are_named(other):
    with pytest.raises(RefusalError, match="--model-impl native"):
        read_config(other("bloom"), model_impl="native")
    with pytest.raises(RefusalError, match="--num-shard 1"):
        new_model(read_config(other("bloom")), ParallelState(0, (0, 2, 4)))


def test_a_tensor_that_the_model_leaves_out_is_reported(other, tmp_path):
    (tmp_path / "config.json").symlink_to(other("bloom") / "config.json")
    # Without the body's prefix, as Bloom's own checkpoints are.
    tensors = load_file(other("bloom") / "model.safetensors")
    tensors = {name.removeprefix("transformer."): each for name, each in tensors.items()}
    save_file(tensors | {"h.2.mlp.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    assert any(
        "1 of the checkpoint's tensors, such as h.2" in each for each in Driver(tmp_path).shard.notices
    )


def test_no_kernel_is_fetched_from_the_hub(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("kernels.get_kernel", lambda name, **_: asked.append(name))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_neo"}))
    assert (read_config(tmp_path).model_impl, asked) == ("transformers", [])


def test_rounding_activations_to_integers_does_not_rule_paged_attention_out():
    # A tiny model has too few activations for any to round the other way.
    model = Path(
        snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
        )
    )
    assert Driver(model, model_impl="transformers", quantize="q8").shard.model.way == "paged"


def test_a_model_is_surveyed_once_while_its_config_stays_the_same(tiny, tmp_path):
    stated = json.loads((tiny("llama") / "config.json").read_text())

    def surveyed(layers, quantize):
        (tmp_path / "config.json").write_text(json.dumps(stated | {"num_hidden_layers": layers}))
        return read_config(tmp_path, quantize, "transformers").survey

    assert surveyed(2, "eetq") is surveyed(2, "")
    assert len(surveyed(1, "").attention_layers) == 1
