"""The configs of tiny hybrid and recent models. Each uses every option that its family has."""

DECODER = {"intermediate_size": 101, "num_key_value_heads": 2, "max_position_embeddings": 4096}
HEADS = DECODER | {"head_dim": 20}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 16}
WINDOWS = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 45}
GROUPED = EXPERTS | {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.7}
QWEN = HEADS | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 11,
    "linear_value_head_dim": 37,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e3,
        "partial_rotary_factor": 0.6,
        "mrope_section": [2, 2, 2],
    },
}
QWEN_MOE = QWEN | EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 37}
GEMMA = HEADS | {
    "num_hidden_layers": 4,
    "sliding_window": 21,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 24,
    "final_logit_softcapping": 4.0,
    "vocab_size_per_layer_input": 259,
}
MINISTRAL = HEADS | {
    "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
}
LFM = DECODER | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
RECENT = {
    "qwen3_5_text": QWEN | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": QWEN_MOE,
    "qwen3_next": QWEN_MOE | {"mlp_only_layers": [1], "attention_bias": True},
    "gemma4_text": GEMMA
    | {"hidden_size_per_layer_input": 13, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gpt_oss": HEADS
    | WINDOWS
    | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 45, "swiglu_limit": 1.5},
    "nemotron_h": HEADS
    | GROUPED
    | {
        "num_hidden_layers": 5,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention"],
        "mamba_num_heads": 6,
        "mamba_head_dim": 37,
        "n_groups": 2,
        "ssm_state_size": 11,
        "chunk_size": 16,
        "moe_latent_size": 35,
        "moe_shared_expert_intermediate_size": 37,
        "mlp_bias": True,
    },
    "granitemoehybrid": DECODER
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
        "num_local_experts": 5,
        "intermediate_size": 45,
        "shared_intermediate_size": 37,
        "mamba_n_heads": 9,
        "mamba_d_state": 11,
        "mamba_chunk_size": 16,
        "mamba_proj_bias": True,
        "time_step_limit": (0.2, 1.5),
    },
    "lfm2": LFM | {"block_multiple_of": 7, "conv_bias": True},
    "lfm2_moe": LFM | EXPERTS | {"num_experts": 5, "num_dense_layers": 1, "routed_scaling_factor": 1.3},
    "deepseek_v3": DECODER
    | GROUPED
    | {
        "num_key_value_heads": 6,
        "first_k_dense_replace": 1,
        "q_lora_rank": 23,
        "kv_lora_rank": 19,
        "qk_nope_head_dim": 13,
        "qk_rope_head_dim": 8,
        "v_head_dim": 11,
        "attention_bias": True,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "glm4_moe": HEADS | GROUPED | {"use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2},
    "olmo3": DECODER
    | WINDOWS
    | {
        "num_key_value_heads": 3,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
            "full_attention": YARN,
        },
    },
    "ministral3": MINISTRAL,
}
# For each multimodal form: its text model's config, and the rest of its own.
MULTIMODAL = {
    "qwen3_5": (
        RECENT["qwen3_5_text"],
        {
            "tie_word_embeddings": True,
            "vision_config": {
                "depth": 1,
                "hidden_size": 8,
                "intermediate_size": 8,
                "num_heads": 1,
                "out_hidden_size": 72,
            },
        },
    ),
    "gemma4": (
        GEMMA
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 45,
        },
        {},
    ),
    "gemma4_unified": (GEMMA | {"num_kv_shared_layers": 2}, {}),
    "mistral3": (
        MINISTRAL | {"model_type": "ministral3"},
        {
            "vision_config": {
                "hidden_size": 8,
                "intermediate_size": 8,
                "num_hidden_layers": 1,
                "num_attention_heads": 1,
                "head_dim": 8,
            }
        },
    ),
}
