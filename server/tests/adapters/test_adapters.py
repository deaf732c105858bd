"""Each kind of adapter gives PEFT's answer, or a refusal that names the cause."""

import json
import pathlib
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from graft_common.errors import RefusalError
from graft_server.adapters.peft.matching import Matcher
from graft_server.adapters.peft.reader import read_adapter
from graft_server.sampling.params import SamplingParams
from harness.adapter_kinds import KINDS
from harness.checkpoints import load_model, write_adapter, write_model
from harness.driver import Driver, Generation, random_tokens
from harness.expected import reference_model


def assert_serves(model, adapter, reference, kernels="auto"):
    driver = Driver(model, kernels)
    driver.generate([Generation(random_tokens(20), driver.install(adapter))])[0].assert_agrees(reference)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("family", KINDS)
def test_all_kinds_in_one_batch_agree_with_peft(tiny, tmp_path, subtests, family, kernels):
    driver, batch = Driver(tiny(family), kernels), {}
    for kind, config in KINDS[family].items():
        adapter = driver.install(write_adapter(tmp_path / kind, tiny(family), **config))
        last = config.get("vocab_size", 259) - 1
        prompt = [5, last, 200, *(token % last for token in random_tokens(14)), 40, 41, 9, 40, 41, 7]
        batch[kind] = Generation(prompt, adapter, adapter_start=20 * ("alora_invocation_tokens" in config))
    driver.generate(list(batch.values()), chunk=11)
    for kind, generation in batch.items():
        with subtests.test(kind):
            vocab_size = KINDS[family][kind].get("vocab_size")
            generation.assert_agrees(reference_model(tiny(family), tmp_path / kind, vocab_size))


def test_an_added_token_is_out_of_other_requests_reach(tiny, tmp_path):
    driver = Driver(tiny("granite"))
    adapter = driver.install(write_adapter(tmp_path, tiny("granite"), vocab_size=260))
    eager = SamplingParams(logit_bias={259: 100.0})
    own, other = driver.generate([Generation([5], adapter, eager), Generation([5], 0, eager)], new_tokens=1)
    assert own.outputs[0].token == 259 != other.outputs[0].token


@pytest.mark.parametrize("dora", [False, True])
def test_torchtunes_files_equal_their_peft_export(tiny, tmp_path, dora):
    export = write_adapter(tmp_path / "peft", tiny("mistral"), use_dora=dora)
    names = {"base_model.model.model.": "", "self_attn": "attn", "o_proj": "output_proj", "gate_proj": "w1"}
    names |= {
        "up_proj": "w3",
        "down_proj": "w2",
        "_A": "_a",
        "_B": "_b",
        "lora_magnitude_vector": "magnitude",
    }
    # Feature i of a head lies beside feature i + 10, with which RoPE rotates it.
    neighbours = [head * 20 + half * 10 + i for head in range(6) for i in range(10) for half in range(2)]
    tensors = {}
    for key, tensor in load_file(export / "adapter_model.safetensors").items():
        rotated = ("q_proj" in key or "k_proj" in key) and "lora_A" not in key
        for old, new in names.items():
            key = key.replace(old, new)
        tensors[key] = tensor[neighbours[: len(tensor)]] if rotated else tensor
    torch.save(tensors, tmp_path / "adapter_model.pt")
    (tmp_path / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]}')
    assert_serves(tiny("mistral"), tmp_path, reference_model(tiny("mistral"), export))
    with pytest.raises(RefusalError, match="Use its PEFT export"):
        Driver(tiny("qwen3")).install(tmp_path)


def test_mlxs_files_equal_the_merged_weights(tiny, tmp_path):
    merged, tensors = load_model(tiny("granite")), {}
    for name, (inputs, outputs) in {
        "model.layers.1.self_attn.v_proj": (72, 12),
        "model.embed_tokens": (259, 72),
    }.items():
        a, b = 0.1 * torch.randn(inputs, 3), 0.1 * torch.randn(3, outputs)
        tensors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
        merged.get_submodule(name).weight.data += 2.5 * (a @ b if "embed" in name else (a @ b).T)
    save_file(tensors, tmp_path / "adapters.safetensors")
    config = {"num_layers": 1, "lora_parameters": {"rank": 3, "scale": 2.5, "alpha": 16}, "iters": 600}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert_serves(tiny("granite"), tmp_path, merged)

    # Versions of this age disagree on whether alpha counts.
    config["lora_layers"] = config.pop("num_layers")
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(RefusalError, match=r"Set lora_parameters\.scale"):
        Driver(tiny("granite")).install(tmp_path)


def test_unsloths_expert_order_equals_pefts(tiny, tmp_path):
    peft = write_adapter(tmp_path / "peft", tiny("mixtral"), **KINDS["mixtral"]["gate and up experts"])
    by_expert = [rank * 5 + expert for expert in range(5) for rank in range(4)]

    def regroup(tensors):
        return {key: each[:, by_expert] if "lora_B" in key else each for key, each in tensors.items()}

    rewritten(peft, tmp_path, {"lora_B_layout": "grouped_by_expert"}, regroup)
    assert_serves(tiny("mixtral"), tmp_path, reference_model(tiny("mixtral"), peft))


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
        ({"use_mora": False, "sine_config": None, "use_gradient_checkpointing": "unsloth"}, dict),
        ({}, renamed("base_model.model.", "")),
        ({}, renamed("base_model.model.", "base_model.model._orig_mod.")),
        ({}, renamed(".weight", ".mine.weight")),
        ({}, lambda tensors: tensors | {"base_model.model.lm_head.lora_velora_embed": torch.ones(2)}),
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


def test_an_alpha_pattern_may_turn_some_modules_off(tiny, plain, tmp_path):
    rewritten(plain, tmp_path, {"alpha_pattern": {"q_proj": 0}})
    assert_serves(tiny("llama"), tmp_path, reference_model(tiny("llama"), tmp_path))


def test_a_target_that_one_layer_lacks_applies_in_the_others(tiny, plain, tmp_path):
    rewritten(
        plain, tmp_path, tensors=lambda tensors: {k: v for k, v in tensors.items() if "0.self_attn" not in k}
    )
    assert_serves(tiny("llama"), tmp_path, reference_model(tiny("llama"), tmp_path))
    warnings = Driver(tiny("llama")).shard.prepare_adapter(1, tmp_path).warnings
    assert "model.layers.0.self_attn.q_proj" in warnings[0]


def test_a_pickle_gives_its_tensors_and_never_runs_code(tiny, plain, tmp_path):
    shutil.copy(plain / "adapter_config.json", tmp_path)
    torch.save(load_file(plain / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    assert_serves(tiny("llama"), tmp_path, reference_model(tiny("llama"), plain))

    torch.save({"lm_head.weight": torch.zeros(1).expand(20000, 20000)}, tmp_path / "adapter_model.bin")
    with pytest.raises(RefusalError, match="more numbers than it holds"):
        Driver(tiny("llama")).install(tmp_path)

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
        ({"peft_type": "LORA "}, dict, "peft_type holds 'LORA '"),
        ({"peft_type": None}, dict, "no peft_type"),
        ({"init_lora_weights": "pissa_niter_4"}, dict, "pissa_niter_4.*changes the base"),
        ({"layer_replication": [[0, 2], [1, 2]]}, dict, "layer replication"),
        ({"alora_invocation_tokens": [500]}, dict, "outside this model's vocabulary"),
        ({"trainable_token_indices": [5]}, dict, "lacks its trainable_tokens_delta"),
        ({"modules_to_save": ["norm"]}, dict, "names model.norm, but the file lacks"),
        (
            {},
            lambda tensors: tensors | {"lm_head.weight": torch.ones(260, 72)},
            "259 tokens and its head 260",
        ),
        ({"r": 8}, dict, r"has shape \[4, \d+\].*need \[8, "),
        ({"r": 0}, dict, "ranks must be 1 or more"),
        ({"lora_alpha": "16"}, dict, "lora_alpha holds '16'"),
        ({"lora_alpha": 0}, dict, "lora_alpha is 0"),
        ({"lora_alpha": 0, "alpha_pattern": {"q_proj": 8}}, dict, "lora_alpha is 0"),
        ({"alpha_pattern": {".*": 0.0}}, dict, "alpha_pattern is 0"),
        ({"lora_alpha": None}, dict, "lora_alpha is null"),
        ({"use_mora": True}, dict, "sets use_mora, which is not known"),
        ({"sine_config": {"frequency": 200}}, dict, "sets sine_config, which is not known"),
        ({"lora_scaling": 4.0}, dict, "sets lora_scaling, which is not known"),
        ({"use_dora": True}, dict, "lacks its lora_magnitude_vector"),
        ({"target_modules": ["q_proj"]}, dict, "down_proj, but adapter_config.json does not target it"),
        ({"target_modules": "("}, dict, "The pattern '\\(' .* fails"),
        ({"target_modules": "((a{999}){999}){999}"}, dict, "take too long"),
        ({"target_modules": r"(\w|\W|.|[^!])*\1\1\1\1"}, dict, "timed out"),
        ({"modules_to_save": ["lm_head"]}, dict, "names lm_head, but the file lacks"),
        ({}, lambda _: {}, "no tensors"),
        ({}, lambda _: {str(i): torch.ones(1) for i in range(10)}, "10 tensors, and at most 9"),
        ({}, renamed("model.layers.1", "model.layers.7"), "layers.7.*no targeted projection"),
        ({}, renamed("model.layers", "transformer.layers"), "transformer.layers.*no targeted projection"),
        (
            {},
            lambda tensors: {k: v for k, v in tensors.items() if "lora_B" in k},
            "lacks its lora_A",
        ),
        ({}, lambda tensors: {k: v / 0 for k, v in tensors.items()}, "NaN or infinity"),
        ({}, lambda tensors: tensors | {"optimizer.step": torch.ones(1)}, "optimizer.step is neither LoRA"),
    ],
)
def test_refusal_names_the_cause(tiny, plain, tmp_path, monkeypatch, config, tensors, message):
    monkeypatch.setattr("graft_server.adapters.peft.matching.TOTAL_SECONDS", 0.5)
    monkeypatch.setattr("graft_server.adapters.peft.tensors.MAX_TENSORS", 9)
    with pytest.raises(RefusalError, match=message):
        Driver(tiny("llama")).install(rewritten(plain, tmp_path, config, tensors))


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
    assert torch.tensor(broken.outputs[-1].logprob).isnan()
    neighbour.assert_agrees(reference_model(tiny("llama")))
    successor.assert_agrees(reference_model(tiny("llama")))


def test_a_pattern_is_not_matched_against_every_expert(tiny, tmp_path, monkeypatch):
    adapter = write_adapter(tmp_path, tiny("qwen3_5_moe_text"), target_modules=r".*\.(q|gate)_proj")
    base, match, names = Driver(tiny("qwen3_5_moe_text")).shard.base, Matcher.match, []
    monkeypatch.setattr(Matcher, "match", lambda *args: names.append(args[2]) or match(*args))
    read_adapter(adapter, base)
    assert not any("layers.1.mlp.experts" in name for name in names)
