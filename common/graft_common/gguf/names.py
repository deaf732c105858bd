"""transformers' names for the tensors of a GGUF file."""

import re

from graft_common.errors import RefusalError

OUTSIDE_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LLAMA = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
QWEN3 = LLAMA | {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
# By architecture. A name with {expert} stands for a tensor that stacks a layer's experts.
IN_LAYERS = {
    "llama": LLAMA
    | {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.{expert}.w1",
        "ffn_up_exps": "block_sparse_moe.experts.{expert}.w3",
        "ffn_down_exps": "block_sparse_moe.experts.{expert}.w2",
    },
    "qwen2": LLAMA,
    "qwen3": QWEN3,
    "qwen3moe": QWEN3
    | {"ffn_gate_inp": "mlp.gate"}
    | {f"ffn_{each}_exps": f"mlp.experts.{{expert}}.{each}_proj" for each in ("gate", "up", "down")},
    "gemma3": QWEN3
    | {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}


def transformers_name(architecture: str, name: str) -> str:
    if found := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name):
        layer, module, parameter = found.groups()
        if layer is None and module in OUTSIDE_LAYERS:
            return f"{OUTSIDE_LAYERS[module]}.{parameter}"
        if layer and module in IN_LAYERS.get(architecture, ()):
            return f"model.layers.{layer}.{IN_LAYERS[architecture][module]}.{parameter}"
    raise RefusalError(
        f"The GGUF file has the tensor {name}, which is not served in a model of the {architecture} "
        "architecture. Serve the original checkpoint, with --quantize q8 or q4."
    )
