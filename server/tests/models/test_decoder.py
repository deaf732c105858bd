"""Every family and back end against transformers with PEFT."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from graft_common.errors import RefusalError
from graft_server.sampling.params import SamplingParams
from harness.checkpoints import DECODERS, every_projection, load_model, write_adapter, write_model
from harness.driver import ALL_KERNELS, CPU_KERNELS, Driver, Generation, random_tokens
from harness.expected import distributions, reference_model


@pytest.mark.parametrize("family", DECODERS)
def test_a_mixed_batch_agrees_with_peft_on_every_back_end(tiny, tmp_path, family):
    model = tiny(family)
    adapters = [
        write_adapter(tmp_path / "all", model, r=5, **every_projection(family)),
        None,
        write_adapter(
            tmp_path / "key",
            model,
            seed=1,
            r=70,
            target_modules=["k_proj", "qkv_proj", "c_attn", "kv_b_proj"],
        ),
    ]
    references = [reference_model(model, adapter) for adapter in adapters]
    for kernels in ALL_KERNELS:
        driver = Driver(model, kernels)
        handles = [driver.install(adapter) if adapter else 0 for adapter in adapters]
        batch = [
            Generation(random_tokens(length), each)
            for length, each in zip((300, 1, 37), handles, strict=True)
        ]
        for generation, reference in zip(driver.generate(batch, chunk=130), references, strict=True):
            generation.assert_agrees(reference)


@pytest.mark.parametrize("kernels", ALL_KERNELS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.05), ("bfloat16", 0.4)])
def test_sixteen_bit_types_stay_near_float32(tiny, tmp_path, kernels, dtype, tolerance):
    adapter = write_adapter(tmp_path, tiny("llama"))
    driver = Driver(tiny("llama"), kernels, dtype)
    (generation,) = driver.generate([Generation(random_tokens(40), driver.install(adapter))])
    generation.assert_agrees(reference_model(tiny("llama"), adapter), tolerance=tolerance)


@pytest.mark.parametrize("kernels", CPU_KERNELS)
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *itertools.product(["mistral", "granitemoe"], ["float32", "float16", "bfloat16"]),
        ("gemma2", "bfloat16"),
        ("qwen2_moe", "float32"),
        *itertools.product(
            ["qwen3_next", "nemotron_h", "lfm2", "deepseek_v3", "gpt_oss", "gemma4_text"], ["bfloat16"]
        ),
    ],
)
def test_results_are_bit_identical_in_any_batch_and_chunks(tiny, tmp_path, kernels, dtype, family):
    driver = Driver(tiny(family), kernels, dtype)
    adapter = driver.install(write_adapter(tmp_path, tiny(family), **every_projection(family)))

    def subject():
        return Generation(
            random_tokens(530), adapter, SamplingParams(do_sample=True, seed=7, top_p=0.9, top_logprobs=2)
        )

    alone = driver.generate([subject()])[0].outputs
    for chunk, neighbours in [(1, 0), (7, 1), (255, 4), (100, 9)]:
        others = [Generation(random_tokens(5 + 31 * i, seed=i), adapter * (i % 2)) for i in range(neighbours)]
        assert driver.generate([*others, subject()], chunk=chunk)[-1].outputs == alone


@pytest.mark.parametrize("kernels", ALL_KERNELS)
def test_all_tokens_may_take_the_same_experts(tiny, kernels):
    (generation,) = Driver(tiny("mixtral"), kernels).generate([Generation([77] * 1731)], chunk=2000)
    generation.assert_agrees(reference_model(tiny("mixtral")))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
        (
            "llama",
            {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True, "max_shard_size": "100KB"},
        ),
        (
            "ministral",
            {"sliding_window": 9, "head_dim": 8, "layer_types": ["full_attention", "sliding_attention"]},
        ),
        ("mixtral", {"sliding_window": 9}),
    ],
)
def test_config_variants(tmp_path, family, changes):
    model = write_model(tmp_path, family, **changes)
    Driver(model).generate([Generation(random_tokens(50))])[0].assert_agrees(reference_model(model))


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_experts_saved_under_their_names_in_memory(tiny, tmp_path, family):
    load_model(tiny(family)).save_pretrained(tmp_path, save_original_format=False)
    Driver(tmp_path).generate([Generation(random_tokens(20))])[0].assert_agrees(reference_model(tiny(family)))


def altered(source, folder, config=None, tensors=None):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | (config or {}))
    )
    merged = load_file(source / "model.safetensors") | (tensors or {})
    save_file({name: each for name, each in merged.items() if each is not None}, folder / "model.safetensors")
    return folder


def test_a_saved_head_wins_over_a_tied_config(tiny, tmp_path):
    model = altered(tiny("llama"), tmp_path, {"tie_word_embeddings": True})
    Driver(model).generate([Generation(random_tokens(20))])[0].assert_agrees(reference_model(model))


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "unheard_of"}, {}, "'unheard_of' is not served: transformers .* does not know"),
        (
            {"architectures": ["LlamaForQuestionAnswering"]},
            {},
            "LlamaForQuestionAnswering is not served",
        ),
        ({"quantization_config": {"quant_method": "aqlm"}}, {}, "quantized by aqlm is not served"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, {}, "'spiral'"),
        ({"is_causal": False}, {}, "causal attention only"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, {}, "per_layer_config is not served"),
        ({"hidden_size": "wide"}, {}, "config.json cannot be read"),
        (
            {"intermediate_size": 100},
            {},
            r"gate_proj\.\w+ is torch.float32 \[101.*implies floats of shape \[100",
        ),
        ({}, {"model.norm.weight": None}, "lacks model.norm.weight"),
        ({}, {"model.layers.0.self_attn.q_norm.weight": torch.ones(12)}, "does not use, such as .*q_norm"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(tiny, tmp_path, config, tensors, message):
    with pytest.raises(RefusalError, match=message):
        Driver(altered(tiny("llama"), tmp_path, config, tensors))


def test_the_tiny_models_notice_an_adapter(tiny, tmp_path):
    """Otherwise the agreement above would prove nothing."""
    adapter = write_adapter(
        tmp_path, tiny("mixtral"), target_parameters=["experts.down_proj"], target_modules=[]
    )
    base, adapted = (
        distributions(reference_model(tiny("mixtral"), each), random_tokens(20)) for each in (None, adapter)
    )
    assert (base - adapted).abs().max() > 0.1
