"""Writes the tiny checkpoints in this folder, each with its format's own library.

Beside each goes `dequantized.json`: the shape and the digest of every matrix as that library widens it.
The libraries are heavy or want an older transformers, so they are not in the lock. To write them again:

    uv pip install --no-deps --target /tmp/quantizers \
        auto-gptq==0.7.1 autoawq==0.2.9 bitsandbytes==0.50.2 compressed-tensors==0.21.0 loguru \
        hqq==0.2.8.post1 termcolor
    PYTHONPATH=/tmp/quantizers:integration-tests python server/tests/quantized/write_fixtures.py
"""

import importlib.util
import json
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config

from harness.checkpoints import write_model
from harness.quantized import digest, probe

# Two ranks cut the inner features, and so groups and blocks, in the middle.
SIZES = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"num_hidden_layers": 1, "tie_word_embeddings": True, "rope_parameters": None}
FAMILY_SIZES = {
    "qwen3_moe": {"head_dim": 32, "num_experts": 3, "moe_intermediate_size": 96},
    "granitemoe": {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 96},
    "gpt2": {"n_inner": 160, "max_position_embeddings": 64},
}


def without_its_init(package):
    """Its __init__ imports model code for transformers 4. The packing code needs none of that."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def linear(weight):
    module = torch.nn.Linear(*weight.shape[::-1], bias=False)
    module.weight.data = weight.float()
    return module


def by_matrix(source, folder, stated, quantize):
    """`quantize` takes a parameter's name and value, and gives what is saved for it and what that means."""
    tensors, widened = load_file(source / "model.safetensors"), {}
    for name in list(filter(re.compile(r"_(proj|linear)\.weight$").search, tensors)):
        saved, widened[name] = quantize(name, tensors.pop(name))
        tensors |= {key: each.contiguous() for key, each in saved.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": stated}
    (folder / "config.json").write_text(json.dumps(config))
    return widened


def gptq(source, folder, bits, group_size, desc_act, sym):
    without_its_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    def quantize(name, weight):
        module, (outputs, inputs) = linear(weight), weight.shape
        solver = GPTQ(module)
        solver.quantizer.configure(bits, perchannel=True, sym=sym, mse=False)
        solver.add_batch(torch.randn(512, inputs) * (0.5 + torch.rand(inputs)), None)
        with patch("torch.cuda.synchronize"):
            scales, zeros, groups = solver.fasterquant(group_size=group_size, actorder=desc_act)
        packed = QuantLinear(bits, group_size, inputs, outputs, bias=False)
        packed.pack(module, scales, zeros, groups)
        packed.scales = packed.scales.half()
        saved = {name.removesuffix("weight") + key: each for key, each in packed.state_dict().items()}
        return saved, packed.float()(torch.eye(inputs)).T

    stated = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group_size,
        "desc_act": desc_act,
        "sym": sym,
    }
    return by_matrix(source, folder, stated, quantize)


def awq(source, folder):
    without_its_init("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def quantize(name, weight):
        lowest, highest = weight.float().unflatten(1, (-1, 32)).aminmax(dim=-1)
        # With room to spare, since the library does not clamp what it rounds.
        scales = ((highest - lowest) / 13.9).T
        packed = WQLinear_GEMM.from_linear(
            linear(weight), 4, 32, scales=scales, zeros=(-lowest.T / scales).ceil()
        )
        saved = {name.removesuffix("weight") + key: each for key, each in packed.state_dict().items()}
        return saved, dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T

    stated = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
    return by_matrix(source, folder, stated, quantize)


def fp8(source, folder, block):
    """transformers' own steps, since it quantizes a whole model only on a GPU."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))

    def quantize(name, weight):
        saved = Fp8Quantize(quantizer).convert({name: weight})
        return saved, Fp8Dequantize(quantizer)._dequantize_one(*saved.values(), torch.float32)

    return by_matrix(source, folder, quantizer.quantization_config.to_dict(), quantize)


def compressed(source, folder, preset, **changes):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.utils import calculate_qparams

    model, scheme = AutoModelForCausalLM.from_pretrained(source), preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    modules = {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
    for module in modules.values():
        grid, weight = torch.atleast_2d(module.weight_scale).shape, module.weight.data
        block = scheme.weights.block_structure or [
            size // count for size, count in zip(weight.shape, grid, strict=True)
        ]
        highest, lowest = (
            sign * torch.nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)
            for sign in (1, -1)
        )
        for parameter, values in zip(
            ("weight_scale", "weight_zero_point"),
            calculate_qparams(lowest, highest, scheme.weights),
            strict=True,
        ):
            getattr(module, parameter).data = values.reshape(module.weight_scale.shape)
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    for module in modules.values():
        module.weight_scale.data = module.weight_scale.data.float()
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight.data for name, module in modules.items()}


def bitsandbytes(source, folder, **settings):
    from bitsandbytes import functional, nn

    config = BitsAndBytesConfig(**settings)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)
    widened = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear4bit):
            module.weight.quant_state.dtype = torch.float32
            widened[f"{name}.weight"] = functional.dequantize_4bit(
                module.weight.data, module.weight.quant_state
            )
        elif isinstance(module, nn.Linear8bitLt):
            widened[f"{name}.weight"] = functional.int8_vectorwise_dequant(
                module.weight.data, module.weight.SCB
            )
    return widened


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FIXTURES = {
    "gptq-4bit-act-order": ("qwen3_moe", partial(gptq, bits=4, group_size=64, desc_act=True, sym=False)),
    "gptq-3bit": ("phi3", partial(gptq, bits=3, group_size=32, desc_act=False, sym=False)),
    "gptq-8bit": ("llama", partial(gptq, bits=8, group_size=-1, desc_act=False, sym=True)),
    "awq": ("qwen2", awq),
    "fp8-block": ("granitemoe", partial(fp8, block=(16, 32))),
    "fp8-tensor": ("phi3", partial(fp8, block=None)),
    "compressed-int4": ("phi3", partial(compressed, preset="W4A16_ASYM", group_size=32)),
    "compressed-int8": ("llama", partial(compressed, preset="W8A8")),
    "compressed-fp8-tensor": ("llama", partial(compressed, preset="FP8")),
    "compressed-fp8-channel": ("llama", partial(compressed, preset="FP8_DYNAMIC")),
    "compressed-fp8-block": ("llama", partial(compressed, preset="FP8_BLOCK", block_structure=[32, 64])),
    "bitsandbytes-nf4": ("llama", partial(bitsandbytes, **NF4, bnb_4bit_use_double_quant=True)),
    "bitsandbytes-nf4-gpt2": ("gpt2", partial(bitsandbytes, **NF4, bnb_4bit_quant_storage="bfloat16")),
    "bitsandbytes-fp4": ("phi3", partial(bitsandbytes, load_in_4bit=True)),
    "bitsandbytes-int8": ("llama", partial(bitsandbytes, load_in_8bit=True)),
}


def write_rounding(file):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weights = torch.randn(16, 128, generator=torch.Generator().manual_seed(0))
    rounded = {kind: dequantize_4bit(*quantize_4bit(weights, quant_type=kind)) for kind in ("nf4", "fp4")}
    save_file({"weights": weights} | rounded, file)


def write_hqq(file):
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    generator = torch.Generator().manual_seed(0)
    # Small weights; and large ones with heavy tails, whose groups run on from row to row.
    cases = {
        "small": 0.02 * torch.randn(12, 128, generator=generator),
        "outliers": torch.randn(8, 96, generator=generator) ** 3,
    }
    cases["small"][0] = 0.01
    tensors = dict(cases)
    for name, weights in cases.items():
        for bits in (4, 3, 2):
            config = BaseQuantizeConfig(nbits=bits, group_size=64)
            layer = HQQLinear(linear(weights.clone()), config, compute_dtype=torch.float32, device="cpu")
            tensors[f"{name}-{bits}bit"] = layer.dequantize().contiguous()
    save_file(tensors, file)


def write_cache_scales(folder):
    """Only the cache is quantized. Beside it go the log-probabilities that the library gives a prompt."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationArgs,
        QuantizationConfig,
        apply_quantization_config,
    )

    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as source, torch.no_grad():
        sizes = SIZES | {"hidden_size": 32, "intermediate_size": 32, "num_key_value_heads": 2}
        model = AutoModelForCausalLM.from_pretrained(write_model(source, "mistral", **sizes))
        # Keys that would saturate without a scale, and values that would vanish.
        attention = model.model.layers[0].self_attn
        for name, factor in {"k_proj": 2e3, "q_proj": 1 / 2e3, "v_proj": 1 / 2e3, "o_proj": 2e3}.items():
            getattr(attention, name).weight *= factor
        scheme = QuantizationArgs(num_bits=8, type="float", strategy="attn_head")
        apply_quantization_config(model, QuantizationConfig(config_groups={}, kv_cache_scheme=scheme))
        attention.k_scale.view(-1).copy_(torch.tensor([17.0, 29.0]))
        attention.v_scale.view(-1).copy_(torch.tensor([7e-6, 4.3e-6]))
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(folder)
        compressor.update_config(folder)
        tokens = torch.arange(3, 259, 7)
        logprobs = AutoModelForCausalLM.from_pretrained(folder)(tokens[None]).logits[0].log_softmax(-1)
    expected = {"tokens": tokens.tolist(), "logprobs": logprobs[range(len(tokens) - 1), tokens[1:]].tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text())) + "\n")
    (folder / "generation_config.json").unlink()


def main():
    write_hqq(Path(__file__).parent / "hqq-rounding.safetensors")
    write_cache_scales(Path(__file__).parent / "compressed-fp8-cache")
    write_rounding(Path(__file__).parent / "bitsandbytes-rounding.safetensors")
    for name, (family, write) in FIXTURES.items():
        folder = Path(__file__).parent / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with tempfile.TemporaryDirectory() as source, torch.no_grad():
            write_model(source, family, dtype="bfloat16", **SIZES | FAMILY_SIZES.get(family, {}))
            widened = write(Path(source), folder)
        facts = {
            key: {"shape": list(each.shape), "digest": digest(each), "probe": probe(each)}
            for key, each in widened.items()
        }
        (folder / "dequantized.json").write_text(json.dumps(facts) + "\n")
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text())) + "\n"
        )
        (folder / "generation_config.json").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
