"""Quantized bases: the weights are their library's, and adapters on top give PEFT's answer."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from graft_common.errors import RefusalError
from graft_server.models.config import read_config
from graft_server.sampling.params import SamplingParams
from graft_server.weights.quantization.hqq import Hqq
from graft_server.weights.quantization.integer import IntegerRounding
from graft_server.weights.quantization.rtn import RoundToNearest
from harness.checkpoints import every_projection, write_adapter, write_model
from harness.driver import ALL_KERNELS, CPU_KERNELS, Driver, Generation, random_tokens
from harness.expected import distributions, reference_model
from harness.quantized import FIXTURES, dequantized, digest, library_facts, probe, write_twin

NAMES = sorted(folder.parent.name for folder in FIXTURES.glob("*/dequantized.json"))


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_are_those_of_the_formats_library(name):
    facts = library_facts(FIXTURES / name)
    ours = dequantized(FIXTURES / name, {parameter: each["shape"] for parameter, each in facts.items()})
    for parameter, matrix in ours.items():
        assert probe(matrix) == pytest.approx(facts[parameter]["probe"], abs=1e-5)
        # That library divides by 127 last, where Graft does so first, so the last bit may differ.
        assert digest(matrix) == facts[parameter]["digest"] or name == "bitsandbytes-int8"


def assert_agrees_everywhere(model, folder, on_two_shards, quantize=""):
    twin, family = write_twin(folder / "twin", model, quantize), read_config(model).model_type
    # DoRA also reads the base's weights, and must see them as the kernels do.
    kind = every_projection(family) | ({} if "moe" in family else {"use_dora": True})
    adapter, prompt = write_adapter(folder / "adapter", twin, **kind), random_tokens(40)
    generations = on_two_shards(model, [(prompt, adapter)], quantize=quantize)
    for kernels in ALL_KERNELS:
        driver = Driver(model, kernels, quantize=quantize)
        generations += driver.generate([Generation(prompt, driver.install(adapter))])
    reference = reference_model(twin, adapter)
    for generation in generations:
        generation.assert_agrees(reference)


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_with_an_adapter_agrees_with_peft(tmp_path, on_two_shards, name):
    assert_agrees_everywhere(FIXTURES / name, tmp_path, on_two_shards)


@pytest.mark.parametrize(
    ("family", "quantize"),
    [("llama", "eetq"), ("qwen2_moe", "bitsandbytes-nf4"), ("phi3", "hqq-3bit"), ("gemma2", "fp8")],
)
def test_quantizing_at_load_is_the_same_on_any_shards(tiny, tmp_path, on_two_shards, family, quantize):
    assert_agrees_everywhere(tiny(family), tmp_path, on_two_shards, quantize)


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.01), ("fp8", 0.03), ("nf4", 0.1), ("fp4", 0.13)])
def test_rounding_loses_no_more_than_its_format_must(kind, error):
    weights = torch.randn(50, 200, generator=torch.Generator().manual_seed(0))
    weights[0] = 0
    rounded = RoundToNearest(kind, 64)(weights).shard(slice(None), slice(None)).dequantize()
    assert (rounded - weights).norm() < error * weights.norm() and not rounded[0].any()


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_rounding_to_four_bits_is_that_of_bitsandbytes(kind):
    """So a QLoRA adapter meets the very weights that it was trained on."""
    saved = load_file(FIXTURES / "bitsandbytes-rounding.safetensors")
    rounded = RoundToNearest(kind, 64)(saved["weights"]).shard(slice(None), slice(None)).dequantize()
    assert torch.equal(rounded, saved[kind])


@pytest.mark.parametrize("bits", [4, 3, 2])
@pytest.mark.parametrize("name", ["small", "outliers"])
def test_hqq_gives_the_weights_of_the_hqq_package(name, bits):
    saved = load_file(FIXTURES / "hqq-rounding.safetensors")
    quantized = Hqq(f"hqq{bits}").shard(saved[name], slice(None), slice(None))
    # float32's rounding grows with the weights. A wrong code would be thousands of times more.
    tolerance = 1e-5 * float(saved[name].abs().max())
    torch.testing.assert_close(quantized.dequantize(), saved[f"{name}-{bits}bit"], atol=tolerance, rtol=0)


@pytest.mark.parametrize("kernels", ALL_KERNELS)
def test_hqq_takes_the_bits_that_it_names_and_one_for_its_scale_and_zero(tmp_path, kernels):
    sizes = {"hidden_size": 192, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 16}
    model = write_model(tmp_path, "qwen2", **sizes)
    for bits in (4, 3, 2):
        config = read_config(model, f"hqq-{bits}bit")
        packed = (
            Driver(model, kernels, "bfloat16", quantize=f"hqq-{bits}bit").shard.weight_bytes - 16 * 192 * 2
        )
        assert packed == config.quantization.packed_bytes(config.spec.projections)
        assert packed == config.spec.projection_parameters * (bits + 1) // 8


CALIBRATED_CACHE = FIXTURES / "compressed-fp8-cache"


def prompt_logprobs(model, kernels="auto", **options):
    tokens = json.loads((CALIBRATED_CACHE / "expected.json").read_text())["tokens"]
    (generation,) = Driver(model, kernels, **options).generate([Generation(tokens)], new_tokens=1, chunk=9)
    return [output.logprob for output in generation.outputs[:-1]]


def test_a_checkpoints_scales_for_an_fp8_cache_apply_as_in_compressed_tensors(on_two_shards):
    expected = json.loads((CALIBRATED_CACHE / "expected.json").read_text())
    (split,) = on_two_shards(CALIBRATED_CACHE, [(expected["tokens"], None)])
    results = [prompt_logprobs(CALIBRATED_CACHE, kernels) for kernels in ALL_KERNELS]
    for logprobs in (*results, [each.logprob for each in split.outputs[: len(expected["logprobs"])]]):
        assert logprobs == pytest.approx(expected["logprobs"], abs=1e-3)


def with_cache_scales(folder, scales, **changes):
    tensors = load_file(restated("fp8-tensor", folder, **changes) / "model.safetensors")
    tensors |= {f"model.layers.0.self_attn.{name}": torch.tensor(each) for name, each in scales.items()}
    save_file(tensors, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    return folder


def test_every_spelling_of_a_caches_scales_applies(tmp_path):
    def logprobs(name, scales, quantize="fp8-kv", **changes):
        return prompt_logprobs(with_cache_scales(tmp_path / name, scales, **changes), quantize=quantize)

    scales = {"k_scale": 0.003, "v_scale": [0.003]}
    expected, unscaled = logprobs("usual", scales), logprobs("unscaled", {})
    assert expected != pytest.approx(unscaled, abs=0.1)
    assert logprobs("AutoFP8", {"kv_scale": 0.003}, "", kv_cache_scheme="static") == expected
    on_projections = {"qkv_proj.k_scale": 0.003, "qkv_proj.v_scale": 0.003}
    modelopt = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    assert logprobs("ModelOpt", on_projections, "", **modelopt) == expected
    assert logprobs("integers", scales, kv_cache_scheme={"type": "int", "num_bits": 8}) == unscaled
    assert logprobs("off", scales, "fp8", kv_cache_scheme="static") == logprobs("plain", {}, "")
    with pytest.raises(RefusalError, match="k_scale must be one positive number"):
        logprobs("uncalibrated", {"k_scale": 0.0})


@pytest.mark.parametrize("kernels", CPU_KERNELS)
@pytest.mark.parametrize("name", ["gptq-4bit-act-order", "bitsandbytes-nf4", "fp8-block", "gptq-8bit"])
def test_results_are_bit_identical_in_any_batch_and_chunks(kernels, name):
    driver = Driver(FIXTURES / name, kernels, "bfloat16", quantize="fp8-kv")

    def subject():
        return Generation(random_tokens(50), sampling=SamplingParams(do_sample=True, seed=7, top_logprobs=2))

    alone = driver.generate([subject()])[0].outputs
    for chunk, neighbours in [(1, 0), (1, 1), (7, 3)]:
        others = [Generation(random_tokens(5 + 31 * i, seed=i)) for i in range(neighbours)]
        assert driver.generate([*others, subject()], chunk=chunk)[-1].outputs == alone


@pytest.mark.parametrize("kernels", ALL_KERNELS)
@pytest.mark.parametrize("name", ["awq", "compressed-fp8-channel", "bitsandbytes-fp4"])
def test_weights_stay_packed_at_the_size_that_the_plan_counts_on(kernels, name):
    config = read_config(FIXTURES / name)
    table = config.spec.vocab_size * config.spec.hidden_size * 2
    packed = Driver(FIXTURES / name, kernels, "bfloat16").shard.weight_bytes - table
    assert packed == pytest.approx(config.quantization.packed_bytes(config.spec.projections), rel=0.1)


@pytest.mark.parametrize("kernels", ALL_KERNELS)
def test_the_fp8_cache_takes_half_the_memory(tiny, kernels):
    plain, small = (Driver(tiny("llama"), kernels, "float16", quantize=each) for each in ("fp8", "fp8-kv"))
    assert small.shard.kv_bytes * 2 == plain.shard.kv_bytes


@pytest.mark.parametrize(
    ("name", "quantize", "notice"),
    [
        ("awq", "awq", None),
        ("compressed-fp8-block", "fp8-kv", None),
        ("awq", "eetq", "leaves the weights"),
    ],
)
def test_a_flag_that_does_something_else_says_so(name, quantize, notice):
    notices = read_config(FIXTURES / name, quantize).quantization.notices
    assert [notice in each for each in notices] == [True] * bool(notice)


def test_a_flag_for_checkpoints_is_refused_without_one(tiny):
    with pytest.raises(RefusalError, match="gptq needs a checkpoint in that format"):
        read_config(tiny("llama"), "gptq")


def restated(name, folder, **changes):
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"version": "gemv"}, "another layout than 4-bit GEMM"),
        ("gptq-8bit", {"checkpoint_format": "marlin"}, "such as Marlin"),
        ("gptq-8bit", {"group_size": "wide"}, "quantization_config cannot be read"),
        ("compressed-int4", {"format": "nvfp4-pack-quantized"}, "as nvfp4-pack-quantized"),
        ("compressed-int4", {"transform_config": {"config_groups": {}}}, "with transforms"),
        ("awq", {"group_size": 64}, r"scales \(torch.float16 \[2, 64\]\) does not fit"),
        ("fp8-block", {"weight_block_size": [128, 128]}, "weight_scale_inv .* does not fit"),
        ("fp8-tensor", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "by ModelOpt as NVFP4"),
        ("awq", {"quant_method": "fp8"}, "lacks model.layers.0.self_attn.q_proj.weight"),
    ],
)
def test_what_would_be_read_wrongly_is_refused(tmp_path, name, changes, message):
    with pytest.raises(RefusalError, match=message):
        Driver(restated(name, tmp_path, **changes))


def test_an_early_gptq_checkpoint_has_its_own_config_and_idle_biases(tmp_path):
    model = restated("gptq-3bit", tmp_path)
    config, tensors = json.loads((model / "config.json").read_text()), load_file(model / "model.safetensors")
    (model / "quantize_config.json").write_text(json.dumps({"bits": 3, "group_size": 32}))
    (model / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    old = {key: each for key, each in tensors.items() if not key.endswith("g_idx")}
    save_file(old | {"model.layers.0.mlp.down_proj.bias": torch.zeros(64)}, model / "model.safetensors")
    early, usual = (
        Driver(each).generate([Generation([5, 6])])[0] for each in (model, FIXTURES / "gptq-3bit")
    )
    assert early.outputs == usual.outputs


@pytest.mark.parametrize(
    ("name", "ending"), [("gptq-4bit-act-order", "g_idx"), ("compressed-int4", "weight_zero_point")]
)
def test_a_tensor_that_the_config_promises_must_be_there(tmp_path, name, ending):
    tensors = load_file(restated(name, tmp_path) / "model.safetensors")
    del tensors[f"model.layers.0.self_attn.o_proj.{ending}"]
    save_file(tensors, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    with pytest.raises(RefusalError, match=f"lacks .*o_proj.{ending}"):
        Driver(tmp_path)


@pytest.mark.parametrize(
    ("name", "place"),
    [("compressed-int8", "compression_config"), ("fp8-tensor", "modelopt"), ("fp8-tensor", "its own file")],
)
def test_other_places_where_quantizers_state_their_format(tmp_path, name, place):
    config = json.loads((restated(name, tmp_path) / "config.json").read_text())
    stated = config.pop("quantization_config")
    if place == "compression_config":
        config[place] = stated
    elif place == "modelopt":
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "FP8"}
    else:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    (tmp_path / "config.json").write_text(json.dumps(config))
    moved, usual = (Driver(each).generate([Generation([5, 6])])[0] for each in (tmp_path, FIXTURES / name))
    assert moved.outputs == usual.outputs


@pytest.mark.parametrize("kernels", ALL_KERNELS)
@pytest.mark.parametrize(("family", "quantize"), [("llama", "q8"), ("granitemoe", "q4"), ("phi", "q4")])
def test_integer_products_stay_near_peft_on_the_rounded_weights(tiny, tmp_path, kernels, family, quantize):
    twin = shutil.copytree(tiny(family), tmp_path / "twin")
    tensors = load_file(twin / "model.safetensors")
    for name, weight in tensors.items():
        if weight.dim() > 1 and "router" not in name:
            rounding = IntegerRounding("q8" if "embed" in name or "lm_head" in name else quantize)
            rows = rounding.shard(weight.flatten(0, -2), slice(None), slice(None))
            tensors[name] = rows.dequantize().reshape(weight.shape).contiguous()
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    adapter, prompt = write_adapter(tmp_path / "adapter", twin, **every_projection(family)), random_tokens(60)

    driver = Driver(tiny(family), kernels, quantize=quantize)
    handle = driver.install(adapter)
    (generation,) = driver.generate([Generation(prompt, handle)], new_tokens=1)
    expected = distributions(reference_model(twin, adapter), prompt)[range(59), prompt[1:]]
    errors = torch.tensor([output.logprob for output in generation.outputs[:59]]) - expected
    # Rounding the activations costs this much.
    assert errors.abs().median() < 0.03
    if kernels in CPU_KERNELS:
        batch = [Generation(random_tokens(9, seed=1)), Generation(prompt, handle)]
        assert driver.generate(batch, new_tokens=1, chunk=7)[1].outputs == generation.outputs


@pytest.mark.parametrize(("kind", "error"), [("q8", 0.006), ("q4", 0.087)])
def test_integer_weights_lose_no_more_than_their_bits_must(kind, error):
    weights = torch.randn(300, 500, generator=torch.Generator().manual_seed(0))
    rounded = IntegerRounding(kind).shard(weights, slice(None), slice(None)).dequantize()
    assert (rounded - weights).norm() / weights.norm() < error
