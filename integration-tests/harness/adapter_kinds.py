"""Every kind of adapter that PEFT writes and Graft serves, as arguments of `write_adapter`."""

GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"
TABLES = ["embed_tokens", "lm_head"]
QUERY = {"target_modules": ["q_proj"]}

PROJECTIONS = {
    "default targets": {"target_modules": None},
    "rank one": {"r": 1},
    "rsLoRA": {"r": 16, "lora_alpha": 5.5, "use_rslora": True},
    "up alone": {"target_modules": ["up_proj"]},
    "dotted names": {"target_modules": ["layers.1.self_attn.v_proj", "mlp.down_proj", "absent"]},
    "regex": {"target_modules": r"(?!.*layers\.0).*\.[qv]_proj"},
    "exclusions": {"exclude_modules": ["layers.0.mlp.up_proj", "k_proj"]},
    "layer filter": QUERY | {"layers_to_transform": 0, "layers_pattern": "layers"},
    "patterns": {"rank_pattern": {"._proj": 3, "q_proj": 9}, "alpha_pattern": {r"1\.mlp\..*": 20}},
    "DoRA": {"use_dora": True},
    "LoRA bias": {"lora_bias": True},
    "trained biases": QUERY | {"bias": "all"},
    "saved projections": QUERY | {"modules_to_save": ["down_proj", "k_proj"]},
    "activated": {"alora_invocation_tokens": [40, 41], "task_type": "CAUSAL_LM"},
}
VOCABULARY = {
    "saved norms": QUERY | {"modules_to_save": ["input_layernorm", "norm"]},
    "head LoRA": {"target_modules": ["lm_head"]},
    "head LoRA with bias": {"target_modules": ["lm_head"], "lora_bias": True},
    "embedding LoRA": {"target_modules": ["embed_tokens"]},
    "table DoRA": {"target_modules": TABLES, "use_dora": True},
    "saved head": QUERY | {"modules_to_save": ["lm_head"]},
    "saved embedding": QUERY | {"modules_to_save": ["embed_tokens"]},
    "trainable tokens": QUERY | {"trainable_token_indices": [200, 5]},
    "grown": QUERY | {"vocab_size": 263},
    "grown with saved tables": QUERY | {"vocab_size": 263, "modules_to_save": TABLES},
    "grown with saved head": QUERY | {"vocab_size": 263, "modules_to_save": ["lm_head"]},
    "grown with table LoRA": {"vocab_size": 330, "target_modules": TABLES},
    "grown with table DoRA": {"vocab_size": 260, "target_modules": TABLES, "use_dora": True},
    "grown with trainable tokens": QUERY
    | {"vocab_size": 261, "trainable_token_indices": {"embed_tokens": [260]}},
    "shrunk": {"vocab_size": 250, "target_modules": TABLES},
}
KEPT_TIED = {
    "tied saved embedding": QUERY | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tied embedding LoRA": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "pattern that does not tie": {
        "target_modules": r".*\.(embed_tokens|q_proj)",
        "ensure_weight_tying": True,
    },
    "tied head LoRA": {"target_modules": ["lm_head"], "ensure_weight_tying": True},
    "trainable tokens apart": QUERY | {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 7]}},
}
EXPERTS = {
    "gate and up experts": {"target_parameters": [GATE_UP], "target_modules": []},
    "down experts": {"target_parameters": [DOWN], "target_modules": []},
    "expert patterns": {"target_parameters": [DOWN, GATE_UP], "rank_pattern": {GATE_UP: 6}},
    "old expert names": {"target_modules": ["w1", "w2", "w3", "gate"]},
    "all linear with experts": {},
}
# Granite's embedding and head are tied; Llama's are not.
KINDS = {"llama": PROJECTIONS | VOCABULARY, "granite": VOCABULARY | KEPT_TIED, "mixtral": EXPERTS}
