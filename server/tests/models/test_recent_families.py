"""Hybrid and recent models: their states, their published files, and what they refuse."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from graft_common.errors import RefusalError
from graft_proto.shard_pb2 import DescribeRequest
from graft_server.service.servicer import ShardServicer
from graft_server.worker.step import NewRequest, Step, StepRow
from harness.checkpoints import every_projection, load_model, write_adapter, write_model
from harness.driver import ALL_KERNELS, Driver, Generation, random_tokens
from harness.expected import reference_model
from harness.recent_families import YARN

HYBRIDS = ["qwen3_5_text", "nemotron_h", "lfm2"]


@pytest.mark.parametrize("kernels", ALL_KERNELS)
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_snapshot_continues_as_the_request_that_saved_it(tiny, family, kernels):
    runner, prompt = Driver(tiny(family), kernels).shard.runner, random_tokens(40)
    runner.run(
        Step([StepRow(0, 0, prompt[:32], [0, 1])], [NewRequest(0, state_slot=1)], saved_states=[(1, 2)])
    )
    (original,) = runner.run(Step([StepRow(0, 32, prompt[32:], [2], samples=True)]))

    def continued(snapshot):
        new = NewRequest(1, cached_tokens=prompt[:32], state_slot=3)
        row = StepRow(1, 32, prompt[32:], [0, 1, 3], samples=True)
        return runner.run(Step([row], [new], restored_states=[(snapshot, 3)]))[0].outputs

    assert continued(snapshot=2) == original.outputs != continued(snapshot=1)


@pytest.mark.parametrize("kernels", ALL_KERNELS)
@pytest.mark.parametrize("family", HYBRIDS)
def test_an_activated_adapter_starts_within_a_chunk_and_a_slot_starts_anew(tiny, tmp_path, family, kernels):
    prompt = random_tokens(30)
    adapter = write_adapter(
        tmp_path,
        tiny(family),
        target_modules=["in_proj", "in_proj_qkv"],
        task_type="CAUSAL_LM",
        alora_invocation_tokens=prompt[19:22],
    )
    driver = Driver(tiny(family), kernels)
    for state in driver.shard.model._recurrent_states:
        state.fill_(torch.nan)
    (generation,) = driver.generate([Generation(prompt, driver.install(adapter), adapter_start=19)])
    generation.assert_agrees(reference_model(tiny(family), adapter))


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "gemma4"])
def test_two_stages_agree_with_peft(tiny, on_two_shards, tmp_path, family):
    adapter = write_adapter(tmp_path, tiny(family), **every_projection(family))
    layers = Driver(tiny(family)).shard.spec.num_layers
    (generation,) = on_two_shards(tiny(family), [(random_tokens(45), adapter)], layer_bounds=(0, 1, layers))
    generation.assert_agrees(reference_model(tiny(family), adapter))


def test_a_multimodal_checkpoint_takes_an_adapter_of_its_text_form(tiny, tmp_path):
    text_form = load_model(tiny("qwen3_5"), kind=AutoModelForCausalLM)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    reference = get_peft_model(text_form, config).eval()
    reference.save_pretrained(tmp_path)
    assert not any("language_model" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    driver = Driver(tiny("qwen3_5"))
    (generation,) = driver.generate([Generation(random_tokens(40), driver.install(tmp_path))])
    generation.assert_agrees(reference)


@pytest.mark.parametrize(
    ("family", "spare"),
    [
        ("qwen3_5", "mtp.layers.0.mlp.up_proj.weight"),
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
        ("gemma4_text", "model.layers.3.self_attn.k_proj.weight"),
    ],
)
def test_published_tensors_that_the_next_token_does_not_need(tiny, tmp_path, family, spare):
    shutil.copytree(tiny(family), tmp_path, dirs_exist_ok=True)
    save_file(
        load_file(tiny(family) / "model.safetensors") | {spare: torch.ones(2, 2)},
        tmp_path / "model.safetensors",
    )
    (generation,) = Driver(tmp_path).generate([Generation(random_tokens(20))])
    generation.assert_agrees(reference_model(tiny(family)))


def test_one_rope_stated_for_all_types_of_layer_is_read_as_transformers_reads_it(tiny, tmp_path):
    config = shutil.copytree(tiny("olmo3"), tmp_path, dirs_exist_ok=True) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_parameters": YARN}))
    (generation,) = Driver(tmp_path).generate([Generation(random_tokens(40))])
    generation.assert_agrees(reference_model(tmp_path))


def test_gpt_oss_as_published_states_no_dtype_and_is_bfloat16(tmp_path):
    stated = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(stated))
    described = ShardServicer(0, "cpu", None).Describe(DescribeRequest(model_folder=str(tmp_path)), None)
    assert described.dtype == "bfloat16"
    # The default config is gpt-oss-120b's, of which only the experts are packed.
    assert described.packed_parameters == 36 * 128 * 3 * 2880**2 == described.packed_bytes * 8 // 5


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5", "nemotron_h"])
def test_fp8_in_blocks_equals_the_weights_that_it_stands_for(tiny, on_two_shards, tmp_path, family):
    plain, packed = (shutil.copytree(tiny(family), tmp_path / name) for name in ("plain", "packed"))
    floats, codes = load_file(plain / "model.safetensors"), load_file(plain / "model.safetensors")
    for name, weight in floats.items():
        # Qwen3.5's FP8 checkpoints leave its two narrow projections as they are.
        if "proj" in name and weight.dim() == 2 and not name.endswith(("_a.weight", "_b.weight")):
            scales = torch.rand([-(-size // 32) for size in weight.shape]) / 100 + 0.01
            spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[
                : len(weight), : weight.shape[1]
            ]
            codes[name], codes[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            floats[name] = codes[name].float() * spread
    save_file(floats, plain / "model.safetensors", {"format": "pt"})
    save_file(codes, packed / "model.safetensors")
    stated = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
    (packed / "config.json").write_text(json.dumps(json.loads((plain / "config.json").read_text()) | stated))
    adapter = write_adapter(tmp_path / "adapter", plain, **every_projection(family))
    (generation,) = on_two_shards(packed, [(random_tokens(40), adapter)])
    generation.assert_agrees(reference_model(plain, adapter))


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4", "qwen3_next", "deepseek_v3", "lfm2"])
def test_eight_bits_at_load_stay_near_the_model(tiny, family):
    exact, rounded = (
        Driver(tiny(family), quantize=each).generate([Generation(random_tokens(60))], new_tokens=1)[0].outputs
        for each in ("", "eetq")
    )
    errors = torch.tensor([one.logprob - other.logprob for one, other in zip(exact, rounded, strict=True)])
    assert 0 < errors.abs().median() < 0.06


@pytest.mark.parametrize("shards", [1, 2])
def test_mxfp4_experts_equal_transformers_reading_of_them(on_two_shards, tmp_path, shards):
    model = write_model(tmp_path / "model", "gpt_oss", hidden_size=96, intermediate_size=96)
    adapter = write_adapter(
        tmp_path / "adapter",
        model,
        target_modules=["q_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    tensors = load_file(model / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        tensors[f"{name}_scales"] = torch.randint(
            121, 125, (experts, outputs, inputs // 32), dtype=torch.uint8
        )
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    config = json.loads((model / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "mxfp4"}
    }
    (model / "config.json").write_text(json.dumps(config))

    dequantized = AutoModelForCausalLM.from_pretrained(
        model,
        quantization_config=Mxfp4Config(dequantize=True),
        dtype=torch.float32,
        experts_implementation="eager",
    )
    reference = PeftModel.from_pretrained(dequantized.float(), adapter).eval()
    if shards == 2:
        generations = on_two_shards(model, [(random_tokens(40), adapter)])
    else:
        drivers = [Driver(model, kernels) for kernels in ALL_KERNELS]
        generations = [
            each.generate([Generation(random_tokens(40), each.install(adapter))])[0] for each in drivers
        ]
    for generation in generations:
        generation.assert_agrees(reference)


@pytest.mark.parametrize(
    ("family", "kind", "cause"),
    [
        (
            "deepseek_v3",
            {"target_modules": ["kv_b_proj"], "task_type": "CAUSAL_LM", "alora_invocation_tokens": [5]},
            "Activated LoRA on kv_b_proj",
        ),
        ("gemma4_text", {"target_modules": ["embed_tokens"], "vocab_size": 263}, "embed_tokens_per_layer"),
        ("gemma4_text", {"target_modules": ["embed_tokens_per_layer"]}, "embed_tokens_per_layer"),
        ("qwen3_5_text", {"target_modules": ["q_proj"], "modules_to_save": ["conv1d"]}, "conv1d"),
        ("qwen3_5_text", {"target_modules": ["q_proj"], "modules_to_save": ["linear_attn"]}, "linear_attn"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(tiny, tmp_path, family, kind, cause):
    adapter = write_adapter(tmp_path, tiny(family), **kind)
    with pytest.raises(RefusalError, match=cause):
        Driver(tiny(family)).install(adapter)


@pytest.mark.parametrize(
    ("family", "split", "cause"),
    [
        ("gemma4_text", {"layer_bounds": (0, 2, 4)}, "--pipeline-stages 1"),
        ("qwen3_5_text", {"shards": 4}, "3 linear key heads cannot fill 4 shards"),
    ],
)
def test_a_split_that_cannot_work_is_refused(tiny, family, split, cause):
    with pytest.raises(RefusalError, match=cause):
        Driver(tiny(family), **split)
