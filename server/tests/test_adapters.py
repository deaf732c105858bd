"""Each kind of adapter gives PEFT's answer, or a refusal that names the cause."""

import json
import pathlib
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from graft_server.errors import RefusalError
from harness.checkpoints import load_model, write_adapter, write_model
from harness.driver import Driver, Generation, random_tokens
from harness.expected import reference_model

GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"
KINDS = {
    "default targets": ("mistral", {"target_modules": None}),
    "rank one": ("llama", {"r": 1}),
    "rsLoRA": ("llama", {"r": 16, "lora_alpha": 5.5, "use_rslora": True}),
    "up alone": ("llama", {"target_modules": ["up_proj"]}),
    "dotted names": ("llama", {"target_modules": ["layers.1.self_attn.v_proj", "mlp.down_proj", "absent"]}),
    "regex": ("llama", {"target_modules": r"(?!.*layers\.0).*\.[qv]_proj"}),
    "exclusions": ("llama", {"exclude_modules": ["layers.0.mlp.up_proj", "k_proj"]}),
    "layer filter": (
        "llama",
        {"target_modules": ["q_proj"], "layers_to_transform": 0, "layers_pattern": "layers"},
    ),
    "patterns": ("llama", {"rank_pattern": {"._proj": 3, "q_proj": 9}, "alpha_pattern": {r"1\.mlp\..*": 20}}),
    "DoRA": ("llama", {"use_dora": True}),
    "LoRA bias": ("llama", {"lora_bias": True}),
    "trained biases": ("llama", {"target_modules": ["q_proj"], "bias": "all"}),
    "head": ("llama", {"target_modules": ["lm_head", "q_proj"]}),
    "saved projections": (
        "llama",
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "down_proj"]},
    ),
    "gate and up experts": ("mixtral", {"target_parameters": [GATE_UP], "target_modules": []}),
    "down experts": ("granitemoe", {"target_parameters": [DOWN], "target_modules": []}),
    "expert patterns": ("mixtral", {"target_parameters": [DOWN, GATE_UP], "rank_pattern": {GATE_UP: 6}}),
    "old expert names": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "all linear with experts": ("mixtral", {}),
}


def assert_serves(model, adapter, reference, kernels="auto"):
    driver = Driver(model, kernels)
    driver.generate([Generation(random_tokens(20), driver.install(adapter))])[0].assert_agrees(reference)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("kind", KINDS)
def test_kind_agrees_with_peft(tiny, tmp_path, kind, kernels):
    family, config = KINDS[kind]
    adapter = write_adapter(tmp_path, tiny(family), **config)
    assert_serves(tiny(family), adapter, reference_model(tiny(family), adapter), kernels)


def test_per_expert_modules_from_transformers_4_agree_with_peft(tiny, tmp_path):
    shapes = {
        f"experts.{e}.{name}": shape
        for e in range(5)
        for name, shape in [("w1", (45, 72)), ("w3", (45, 72)), ("w2", (72, 45))]
    }
    tensors = {}
    for layer in range(2):
        for name, (outputs, inputs) in (shapes | {"gate": (5, 72)}).items():
            module = f"base_model.model.model.layers.{layer}.block_sparse_moe.{name}"
            tensors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(4, inputs)
            tensors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(outputs, 4)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["w1", "w2", "w3", "gate"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert_serves(tiny("mixtral"), tmp_path, reference_model(tiny("mixtral"), tmp_path))


def test_granites_router_under_its_old_name_equals_the_merged_weights(tiny, tmp_path):
    a, b = 0.3 * torch.randn(4, 72), 0.3 * torch.randn(5, 4)
    module = "base_model.model.model.layers.1.block_sparse_moe.router.layer"
    save_file(
        {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, tmp_path / "adapter_model.safetensors"
    )
    (tmp_path / "adapter_config.json").write_text(
        '{"peft_type": "LORA", "r": 4, "target_modules": ["layer"]}'
    )
    merged = load_model(tiny("granitemoe"))
    merged.model.layers[1].block_sparse_moe.router.weight.data += 2 * b @ a
    assert_serves(tiny("granitemoe"), tmp_path, merged)


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    return write_adapter(
        tmp_path_factory.mktemp("plain"), tiny("llama"), target_modules=["q_proj", "down_proj"]
    )


def rewritten(source, folder, config=None, tensors=lambda tensors: tensors):
    stated = json.loads((source / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(stated | (config or {})))
    save_file(tensors(load_file(source / "adapter_model.safetensors")), folder / "adapter_model.safetensors")
    return folder


def renamed(old, new):
    return lambda tensors: {key.replace(old, new): tensor for key, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("config", "tensors"),
    [
        ({"base_model_name_or_path": None, "fan_in_fan_out": None, "use_dora": None, "novel": 1}, dict),
        ({}, renamed("base_model.model.", "")),
        ({}, renamed("base_model.model.", "base_model.model._orig_mod.")),
        ({}, renamed(".weight", ".mine.weight")),
        ({}, lambda tensors: {key: tensor.double() for key, tensor in tensors.items()}),
    ],
)
def test_other_spellings_of_the_same_adapter(tiny, plain, tmp_path, config, tensors):
    assert_serves(
        tiny("llama"), rewritten(plain, tmp_path, config, tensors), reference_model(tiny("llama"), plain)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_files(tiny, plain, tmp_path, dtype):
    rewritten(plain, tmp_path, tensors=lambda tensors: {key: each.to(dtype) for key, each in tensors.items()})
    assert_serves(tiny("llama"), tmp_path, reference_model(tiny("llama"), tmp_path))


def test_a_target_that_one_layer_lacks_applies_in_the_others(tiny, plain, tmp_path):
    rewritten(
        plain, tmp_path, tensors=lambda tensors: {k: v for k, v in tensors.items() if "0.self_attn" not in k}
    )
    assert_serves(tiny("llama"), tmp_path, reference_model(tiny("llama"), tmp_path))
    _, warnings = Driver(tiny("llama")).shard.prepare_adapter(1, tmp_path)
    assert "model.layers.0.self_attn.q_proj" in warnings[0]


def test_a_pickle_gives_its_tensors_and_never_runs_code(tiny, plain, tmp_path):
    shutil.copy(plain / "adapter_config.json", tmp_path)
    torch.save(load_file(plain / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    assert_serves(tiny("llama"), tmp_path, reference_model(tiny("llama"), plain))

    class Code:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    torch.save({"weights": Code()}, tmp_path / "adapter_model.bin")
    with pytest.raises(RefusalError, match="more than tensors"):
        Driver(tiny("llama")).install(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"peft_type": "ADALORA"}, dict, "ADALORA adapters are not served"),
        ({"peft_type": None}, dict, "no peft_type"),
        ({"init_lora_weights": "pissa_niter_4"}, dict, "pissa_niter_4.*changes the base"),
        ({"layer_replication": [[0, 2], [1, 2]]}, dict, "layer replication"),
        ({"alora_invocation_tokens": [5]}, dict, "activated LoRA"),
        ({"r": 8}, dict, r"has shape \[4, \d+\].*need \[8, "),
        ({"r": 0}, dict, "ranks must be 1 or more"),
        ({"lora_alpha": "16"}, dict, "lora_alpha holds '16'"),
        ({"use_dora": True}, dict, "lacks its LoRA tensor 'magnitude'"),
        ({"target_modules": ["q_proj"]}, dict, "down_proj, but adapter_config.json does not target it"),
        ({"target_modules": "("}, dict, "The pattern '\\(' .* fails"),
        ({"modules_to_save": ["lm_head"]}, dict, "names lm_head, but the file lacks"),
        ({}, lambda _: {}, "no tensors"),
        ({}, renamed("model.layers.1", "model.layers.7"), "layers.7.*no targeted projection"),
        ({}, renamed("model.layers", "transformer.layers"), "transformer.layers.*no targeted projection"),
        (
            {},
            lambda tensors: {k: v for k, v in tensors.items() if "lora_B" in k},
            "lacks its LoRA tensor 'a'",
        ),
        ({}, lambda tensors: {k: v / 0 for k, v in tensors.items()}, "NaN or infinity"),
        ({}, lambda tensors: tensors | {"optimizer.step": torch.ones(1)}, "optimizer.step is no part"),
    ],
)
def test_refusal_names_the_cause(tiny, plain, tmp_path, config, tensors, message):
    with pytest.raises(RefusalError, match=message):
        Driver(tiny("llama")).install(rewritten(plain, tmp_path, config, tensors))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"target_modules": ["embed_tokens"]}, "changes the embeddings"),
        ({"modules_to_save": ["input_layernorm"]}, "replaces a norm"),
        ({"trainable_token_indices": [5]}, "trainable tokens"),
    ],
)
def test_kinds_that_are_not_served_are_refused_by_name(tiny, tmp_path, config, message):
    with pytest.raises(RefusalError, match=message):
        Driver(tiny("llama")).install(write_adapter(tmp_path, tiny("llama"), **config))


def test_a_cut_off_file_is_refused(tiny, plain, tmp_path):
    file = rewritten(plain, tmp_path) / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(RefusalError, match="cannot be read"):
        Driver(tiny("llama")).install(tmp_path)


def test_an_adapter_for_another_model_is_refused(plain, tmp_path):
    with pytest.raises(RefusalError, match="trained on this model"):
        Driver(write_model(tmp_path, "llama", hidden_size=48)).install(plain)


def test_overflow_fails_its_own_request_and_spoils_no_block(tiny, plain, tmp_path):
    driver = Driver(tiny("llama"), blocks=4)
    huge = rewritten(plain, tmp_path, tensors=lambda tensors: {k: v * 1e30 for k, v in tensors.items()})
    broken, neighbour = driver.generate(
        [Generation(random_tokens(25), driver.install(huge)), Generation([5] * 25)]
    )
    (successor,) = driver.generate([Generation(random_tokens(50))], chunk=3)
    assert torch.tensor(broken.outcomes[-1].logprob).isnan()
    neighbour.assert_agrees(reference_model(tiny("llama")))
    successor.assert_agrees(reference_model(tiny("llama")))
