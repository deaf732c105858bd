"""Shrinks a family's default config, and keeps each kind of layer that it has."""

import copy
from typing import Any

from transformers import CONFIG_MAPPING

from benchmarks.families.overrides import OVERRIDES

VOCAB_SIZE = 272
# Shorter than the prompts, so that a wrong window shows.
WINDOW = 8
# Each value, and the names that families have for it.
SIZES: list[tuple[Any, str]] = [
    (VOCAB_SIZE, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    (64, "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim lru_width"),
    (96, "intermediate_size ffn_dim n_inner dff d_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim"),
    (96, "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "expert_ffn_hidden_size shared_experts_intermediate_size moe_shared_expert_intermediate_size"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    (4, "decoder_attention_heads encoder_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads num_global_key_value_heads"),
    (16, "head_dim kv_channels swa_head_dim v_head_dim qk_nope_head_dim"),
    (32, "global_head_dim q_lora_rank kv_lora_rank index_head_dim"),
    (8, "qk_rope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank index_topk"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    # With fewer, an indexer's scores are often all zero, and the order of ties would decide what is seen.
    (32, "index_n_heads"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts"),
    (1, "n_group topk_group first_k_dense_replace num_dense_layers n_groups mamba_n_groups"),
    (16, "linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (2, "linear_num_key_heads"),
    (4, "linear_num_value_heads linear_num_heads"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_state state_size ssm_state_size chunk_size mamba_chunk_size"),
    (16, "mamba_d_head mamba_head_dim mamba_headdim"),
    (WINDOW, "sliding_window window_size attention_window_size sliding_window_size attention_chunk_size"),
    (512, "max_position_embeddings n_positions max_seq_len max_target_positions"),
    (0, "pad_token_id num_nextn_predict_layers"),
    (1, "bos_token_id decoder_start_token_id"),
    (2, "eos_token_id"),
]
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "encoder_layers")
# Of a tower for images or sound, which never runs.
TOWER_DEPTHS = ("depth", "num_blocks", "num_global_layers", "conf_num_hidden_layers")
# Configs derive these from the others.
DERIVED = ("qk_head_dim", "per_layer_config", "transformers_version", "model_type", "_name_or_path")


def tiny_config(family: str, **settings: Any) -> Any:
    config_class = CONFIG_MAPPING[family]
    overrides = copy.deepcopy(OVERRIDES.get(family, {})) | settings
    try:
        default = config_class()
    except Exception:  # It has no defaults for some of its parts.
        return config_class(**overrides)
    return config_class(**_merged(_shrunk(default), overrides))


def _shrunk(default: Any) -> dict[str, Any]:
    stated = {name: value for name, value in default.to_dict().items() if name not in DERIVED}
    # A config computes these from the other sizes.
    tiny = {
        name: value
        for name, value in stated.items()
        if type(value) is not int or getattr(type(default), name, 0) not in (None, "auto")
    }
    for value, names in SIZES:
        tiny |= {name: value for name in names.split() if type(stated.get(name)) is int}
    tiny |= {name: 1 for name in TOWER_DEPTHS if name in stated}
    if "kv_lora_rank" in stated:
        tiny |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in stated else {})
    if stated.get("is_decoder") is False or stated.get("is_encoder_decoder"):
        tiny |= {"is_decoder": True} | (
            {"is_encoder_decoder": False} if "is_encoder_decoder" in stated else {}
        )
    for name in default.sub_configs:
        if part := getattr(default, name, None):
            tiny[name] = _shrunk(part) | ({"model_type": part.model_type} if part.model_type else {})
    _shorten_rope_sections(tiny)
    return tiny | _fewer_layers(stated)


def _fewer_layers(stated: dict[str, Any]) -> dict[str, Any]:
    counts = [name for name in LAYER_COUNTS if type(stated.get(name)) is int]
    if not counts:
        return {}
    layers = stated[counts[0]]
    lists = {name: each for name, each in stated.items() if isinstance(each, list) and len(each) == layers}
    kinds = [repr([each[layer] for each in lists.values()]) for layer in range(layers)]
    kept = sorted({0, min(1, layers - 1), *map(kinds.index, kinds)})[:5]
    return dict.fromkeys(counts, len(kept)) | {name: [each[i] for i in kept] for name, each in lists.items()}


def _shorten_rope_sections(tiny: dict[str, Any]) -> None:
    rope = tiny.get("rope_parameters") or {}
    if "mrope_section" in rope:
        pairs = int(16 * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]


def _merged(tiny: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    return tiny | {
        name: _merged(tiny[name], value) if isinstance(value, dict) and tiny.get(name) else value
        for name, value in overrides.items()
    }
