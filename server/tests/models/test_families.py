"""What sets families apart: adapters on their odd parts, their old files, and their split over two ranks."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from graft_common.errors import RefusalError
from graft_server.adapters.merging import Merge
from graft_server.models.families.gemma import gemma
from harness.checkpoints import (
    DECODERS,
    SERVED_FAMILIES,
    every_projection,
    load_model,
    write_adapter,
    write_model,
)
from harness.driver import Driver, Generation, random_tokens
from harness.expected import reference_model

QUERY = {"target_modules": ["q_proj"]}
ODD_ADAPTERS = {
    "qwen3": [QUERY | {"modules_to_save": ["q_norm", "k_norm"]}],
    "qwen2_moe": [{"target_modules": ["gate_proj", "up_proj", "down_proj"]}],
    "gemma2": [
        QUERY | {"modules_to_save": ["post_feedforward_layernorm", "norm"]},
        {"target_modules": ["embed_tokens", "lm_head"], "vocab_size": 263},
    ],
    "phi": [
        QUERY | {"modules_to_save": ["lm_head", "q_layernorm"]},
        QUERY | {"bias": "all"},
        {"target_modules": ["lm_head", "embed_tokens"], "use_dora": True, "vocab_size": 263},
    ],
    "phi3": [{"use_dora": True}, {"target_modules": ["o_proj"], "modules_to_save": ["gate_up_proj"]}],
    "cohere": [QUERY | {"modules_to_save": ["q_norm", "k_norm", "norm"]}],
    "qwen3_5_text": [{"use_dora": True}, QUERY | {"modules_to_save": ["norm", "in_proj_a"]}],
    "gemma4_text": [
        {"target_modules": ["embed_tokens", "k_proj"], "modules_to_save": ["per_layer_projection_norm"]}
    ],
    "gpt_oss": [QUERY | {"modules_to_save": ["router"]}],
    "granitemoehybrid": [
        {"target_modules": ["in_proj", "out_proj"], "use_dora": True, "modules_to_save": ["norm"]},
        {"target_modules": ["in_proj"], "bias": "lora_only"},
    ],
    "deepseek_v3": [
        {"target_modules": ["kv_b_proj"], "use_dora": True, "modules_to_save": ["kv_a_layernorm"]},
        {"target_modules": ["kv_b_proj"], "lora_bias": True},
        {"target_modules": ["q_b_proj"], "modules_to_save": ["kv_b_proj"]},
        {"target_modules": "all-linear"},
    ],
    "olmo3": [QUERY | {"modules_to_save": ["q_norm", "k_norm"]}],
    "gpt2": [
        {"use_dora": True, "fan_in_fan_out": True},
        {"target_modules": None, "fan_in_fan_out": True, "modules_to_save": ["c_proj", "ln_f"]},
    ],
}


@pytest.mark.parametrize("family", [family for family in DECODERS if family not in SERVED_FAMILIES])
def test_two_shards_agree_with_peft(tiny, on_two_shards, tmp_path, family):
    model, kinds = tiny(family), [every_projection(family), *ODD_ADAPTERS.get(family, [])]
    adapters = [write_adapter(tmp_path / str(index), model, **kind) for index, kind in enumerate(kinds)]
    generations = on_two_shards(model, [(random_tokens(45), adapter) for adapter in adapters])
    for generation, adapter, kind in zip(generations, adapters, kinds, strict=True):
        generation.assert_agrees(reference_model(model, adapter, kind.get("vocab_size")))


def assert_serves(model, like, adapter=None, adapter_like=None):
    driver = Driver(model)
    (generation,) = driver.generate(
        [Generation(random_tokens(40), driver.install(adapter) if adapter else 0)]
    )
    generation.assert_agrees(reference_model(like, adapter_like))


def with_config(source, folder, dropped, stated):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in ("dtype", *dropped)}
    (folder / "config.json").write_text(json.dumps(kept | stated | {"torch_dtype": "float32"}))
    return folder


@pytest.mark.parametrize(
    ("family", "stated"),
    [
        (
            "qwen2",
            {
                "rope_theta": 1e6,
                "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
            },
        ),
        ("gemma", {"rope_theta": 1e3, "hidden_act": "gelu"}),
        (
            "gemma3_text",
            {
                "rope_theta": 1e5,
                "rope_local_base_freq": 300.0,
                "sliding_window_pattern": 2,
                "rope_scaling": {"rope_type": "linear", "factor": 2.0},
            },
        ),
        ("phi", {"rope_theta": 1e3, "partial_rotary_factor": 0.34, "rope_scaling": None}),
        (
            "phi3",
            {
                "original_max_position_embeddings": 16,
                "rope_scaling": {
                    "type": "longrope",
                    "short_factor": [1, 2, 3, 4],
                    "long_factor": [2, 5, 8, 9],
                },
            },
        ),
    ],
)
def test_configs_from_transformers_4(tiny, tmp_path, family, stated):
    dropped = ["rope_parameters", "layer_types", "_sliding_window_pattern"]
    model = with_config(tiny(family), tmp_path, dropped, stated)
    assert_serves(model, like=model)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phi", {"qk_layernorm": False, "tie_word_embeddings": True}),
        ("cohere", {"use_qk_norm": False}),
        (
            "deepseek_v3",
            {
                "q_lora_rank": None,
                "rope_interleave": False,
                "norm_topk_prob": False,
                "n_group": 1,
                "topk_group": 1,
            },
        ),
        ("nemotron_h", {"moe_latent_size": None, "use_conv_bias": False, "use_bias": True}),
        (
            "granitemoehybrid",
            {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 3},
        ),
        (
            "granitemoehybrid",
            {"layer_types": ["linear_attention"] * 2, "mamba_d_conv": 2, "use_cache": False},
        ),
        ("lfm2", {"block_auto_adjust_ff_dim": False, "conv_bias": False}),
    ],
)
def test_optional_parts(tmp_path, family, changes):
    model = write_model(tmp_path, family, **changes)
    assert_serves(model, like=model)


def test_a_gemma_3_adapter_fits_under_the_names_of_transformers_4(tiny, tmp_path):
    adapter = write_adapter(tmp_path / "new", tiny("gemma3"), target_modules=["q_proj", "up_proj"])
    old = shutil.copytree(adapter, tmp_path / "old")
    tensors = load_file(adapter / "adapter_model.safetensors")
    renamed = {
        key.replace(".model.language_model.", ".language_model.model."): each for key, each in tensors.items()
    }
    assert renamed.keys() != tensors.keys() and any("vision_tower" in key for key in renamed)
    save_file(renamed, old / "adapter_model.safetensors")
    assert_serves(tiny("gemma3"), tiny("gemma3"), old, adapter)

    other = write_adapter(tmp_path / "other", tiny("gemma3"), seed=1, target_modules=["q_proj", "up_proj"])
    driver = Driver(tiny("gemma3"))
    merges = [driver.install(Merge([other, each], [1, 1], "ties", 0.5)) for each in (adapter, old)]
    alike, mixed = driver.generate([Generation(random_tokens(20), each) for each in merges])
    assert mixed.outputs == alike.outputs


def test_stacked_and_separate_experts_are_not_pruned_as_if_they_were_unrelated(tiny, tmp_path):
    model = tiny("qwen3_moe")
    stacked = write_adapter(
        tmp_path / "stacked", model, target_parameters=["experts.down_proj"], target_modules=[]
    )
    apart, module = tmp_path / "apart", "base_model.model.model.layers.0.mlp.experts.0.down_proj"
    LoraConfig(r=4, target_modules=["down_proj"]).save_pretrained(apart)
    tensors = {f"{module}.lora_A.weight": torch.ones(4, 45), f"{module}.lora_B.weight": torch.ones(72, 4)}
    save_file(tensors, apart / "adapter_model.safetensors")
    with pytest.raises(RefusalError, match="one adapter stacks and another holds apart"):
        Driver(model).install(Merge([stacked, apart], [1, 1], "ties", 0.5))


@pytest.mark.parametrize("files", [1, 3])
def test_pickled_weights(tiny, tmp_path, files):
    shutil.copy(tiny("gpt2") / "config.json", tmp_path)
    tensors = load_model(tiny("gpt2")).state_dict() | {"transformer.h.0.attn.bias": torch.ones(1, dtype=bool)}
    places = {
        key: f"part-{index % files}.bin" if files > 1 else "pytorch_model.bin"
        for index, key in enumerate(tensors)
    }
    for file in set(places.values()):
        own = {key: tensor for key, tensor in tensors.items() if places[key] == file}
        torch.save(own, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert_serves(tmp_path, like=tiny("gpt2"))


def test_a_pickle_of_more_than_tensors_is_refused(tiny, tmp_path):
    shutil.copy(tiny("gpt2") / "config.json", tmp_path)
    torch.save(torch.nn.Linear(2, 2), tmp_path / "pytorch_model.bin")
    with pytest.raises(RefusalError, match="holds more than tensors"):
        Driver(tmp_path)


def test_two_sets_of_weights_in_one_folder_are_not_mixed(tiny, tmp_path):
    shutil.copy(tiny("llama") / "config.json", tmp_path)
    shutil.copy(tiny("llama") / "model.safetensors", tmp_path / "first.safetensors")
    norm = load_file(tmp_path / "first.safetensors")["model.norm.weight"]
    save_file({"model.norm.weight": norm}, tmp_path / "second.safetensors")
    assert_serves(tmp_path, like=tiny("llama"))
    save_file({"model.norm.weight": norm + 1}, tmp_path / "third.safetensors")
    with pytest.raises(RefusalError, match=r"different values of model\.norm\.weight"):
        Driver(tmp_path)


def test_the_first_gemmas_gelu_is_the_tanh_form_even_if_transformers_leaves_it(tiny):
    config = AutoConfig.from_pretrained(tiny("gemma"))
    assert config.hidden_act == "gelu_pytorch_tanh"
    expected, config.hidden_act = gemma(config), "gelu"
    assert gemma(config) == expected
