"""Tiny GGUF files, and the checkpoints that they were converted from.

llama.cpp's `convert_hf_to_gguf.py --outtype bf16` made each file in FIXTURES from `write_original`'s folder.
The tokenizer.model beside them is a SentencePiece BPE that was trained on a few pages of these docs.
For qwen3_moe, the converter was made to read that too.
"""

import json
import shutil
import zlib
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from graft_store.models.name import ModelName
from graft_store.models.sources import open_model
from harness.checkpoints import CHAT_TEMPLATE, GEMMA3, LLAMA3_ROPE

FIXTURES = Path(__file__).parents[2] / "server/tests/gguf"
SHAPES = {
    "vocab_size": 352,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 512}
ORIGINALS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "rope_parameters": LLAMA3_ROPE},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2, "tie_word_embeddings": True},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16, "rope_parameters": YARN, "tie_word_embeddings": True},
    "qwen3_moe": {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
        "tie_word_embeddings": True,
    },
    "gemma3_text": {
        "num_hidden_layers": 6,
        "sliding_window": 21,
        "query_pre_attn_scalar": 8,
        "final_logit_softcapping": 4.0,
        "rope_parameters": GEMMA3["rope_parameters"],
    },
}


def write_original(folder, family):
    """Its weights are the same on any machine, and bfloat16 holds them exactly."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPES | ORIGINALS[family]))
    for name, parameter in model.named_parameters():
        steps = np.random.RandomState(zlib.crc32(name.encode())).randint(-40, 41, parameter.shape)
        parameter.data = torch.tensor(steps / 128 + ("norm" in name and family != "gemma3_text")).float()
    model.save_pretrained(folder)
    shutil.copy(FIXTURES / "tokenizer.model", folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    return folder


def rewrite(file, family="llama", metadata=None, types=None, widened=False, **writer_options):
    """A fixture with other metadata, or with `types` for the matrices whose names have a word.

    `widened` stores what those types dequantize to. None removes a key.
    """
    reader = gguf.GGUFReader(FIXTURES / f"{family}.gguf")
    stated = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    stated |= metadata or {}
    writer = gguf.GGUFWriter(file, stated.pop("general.architecture"), **writer_options)
    for key, value in stated.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        data, kind = gguf.dequantize(tensor.data, tensor.tensor_type), None
        for word, name in (types or {}).items():
            if word in tensor.name and data.ndim > 1:
                kind = gguf.GGMLQuantizationType[name]
        if kind:
            data = gguf.quantize(data, kind)
        if kind and widened:
            data, kind = gguf.dequantize(data, kind), None
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def folder_for(model_id, cache):
    """What the launcher hands to the shards."""
    return open_model(ModelName.parse(str(model_id), None, "hub"), cache, None, with_code=False).folder


def random_blocks(type_name, outputs, inputs):
    """Every bit is random, apart from the float16 scales, which are finite and small."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    random = np.random.default_rng(0)
    blocks = random.integers(256, size=(outputs, inputs // weights, size), dtype=np.uint8)
    scales = blocks[..., -2:] if type_name == "Q6_K" else blocks[..., :4]
    scales[:] = (random.normal(size=scales[..., ::2].shape) / weights / 8).astype(np.float16).view(np.uint8)
    return blocks.reshape(outputs, -1)
