"""Tiny random models and adapters, written by transformers and PEFT themselves.

Weights are large enough that a wrong layer shows, and sizes are odd so that nothing divides evenly.
"""

import re

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedTokenizerFast,
)

from harness.recent_families import DECODER, MULTIMODAL, RECENT

SPECIAL_TOKENS = ["<s>", "<pad>", "</s>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
COMMON = {
    "vocab_size": 259,
    "hidden_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.15,
}
ENCODER = {"intermediate_size": 101, "max_position_embeddings": 130}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 45}
GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
WINDOW = {"sliding_window": 21}
QWEN = DECODER | WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
QWEN_EXPERTS = QWEN | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 45}
GEMMA = DECODER | WINDOW | {"head_dim": 20, "query_pre_attn_scalar": 9}
GEMMA3 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
    },
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
DECODERS = {
    "llama": DECODER | {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
    "mistral": DECODER | {"sliding_window": 21, "head_dim": 20, "num_key_value_heads": 3},
    "mixtral": DECODER | EXPERTS,
    "smollm3": DECODER | WINDOW | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
    "granite": DECODER | GRANITE | {"num_key_value_heads": 1},
    "granitemoe": DECODER | GRANITE | EXPERTS | {"num_experts_per_tok": 3},
    "qwen2": QWEN | {"tie_word_embeddings": True},
    "qwen3": QWEN | {"head_dim": 20},
    "qwen2_moe": QWEN_EXPERTS
    | {"shared_expert_intermediate_size": 37, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen3_moe": QWEN_EXPERTS | {"head_dim": 20, "norm_topk_prob": True},
    "gemma": DECODER | {"head_dim": 20, "num_key_value_heads": 1},
    "gemma2": GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA3 | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3": {
        "text_config": COMMON | GEMMA3,
        "vision_config": VISION | {"image_size": 16},
        "mm_tokens_per_image": 1,
    },
    "phi": DECODER | {"qk_layernorm": True},
    "phi3": DECODER | WINDOW | {"partial_rotary_factor": 0.7, "num_key_value_heads": 3},
    "cohere": DECODER | {"use_qk_norm": True, "logit_scale": 0.7, "num_key_value_heads": 3},
    "gpt2": {"n_inner": 101, "max_position_embeddings": 4096, "scale_attn_by_inverse_layer_idx": True},
    **RECENT,
    **{family: rest | {"text_config": COMMON | text} for family, (text, rest) in MULTIMODAL.items()},
}
# These go through the real server on every count of shards; the others share one pair of processes.
SERVED_FAMILIES = ["llama", "mistral", "mixtral", "granite", "granitemoe"]
# Arguments of `write_model` for each RoPE that changes after 40 tokens.
LENGTH_DEPENDENT = {
    "dynamic": {
        "family": "llama",
        "max_position_embeddings": 40,
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e3, "factor": 8.0},
    },
    "longrope": {
        "family": "phi3",
        "original_max_position_embeddings": 40,
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": [1, 2, 3, 4],
            "long_factor": [2, 5, 8, 9],
        },
    },
}
ENCODERS = {
    "bert": ENCODER,
    "xlm-roberta": ENCODER,
    "distilbert": {"hidden_dim": 101, "max_position_embeddings": 130},
    "modernbert": ENCODER
    | {"num_hidden_layers": 3, "local_attention": 40, "global_attn_every_n_layers": 2}
    | {"classifier_pooling": "mean", "cls_token_id": 0, "sep_token_id": 2},
}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]


def byte_tokenizer():
    """One token a byte, after `<s>`."""
    pieces = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def write_model(folder, family, *, labels=(), kind=None, max_shard_size="1GB", **overrides):
    """With `labels` it classifies tokens, unless `kind` is another of transformers' auto classes."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **COMMON | (DECODERS | ENCODERS).get(family, DECODER) | overrides)
    if labels:
        config.id2label = dict(enumerate(labels))
    kind = kind or (
        AutoModelForTokenClassification
        if labels
        else AutoModel
        if family in ENCODERS
        else AutoModelForImageTextToText
        if family in MULTIMODAL
        else AutoModelForCausalLM
    )
    save_random(folder, kind.from_config(config), max_shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder


def save_random(folder, model, max_shard_size="1GB"):
    buffers = [each for each in model.named_buffers() if each[0].endswith(("_bias", "layer_scalar"))]
    for name, parameter in [*model.named_parameters(), *buffers]:
        # Norms and biases start as ones and zeros, which would hide a mix-up.
        if parameter.dim() == 1 or "norm" in name or name.endswith("_proj_bias"):
            parameter.data += 0.2 * torch.randn_like(parameter)
        # Some heads must remember for long, or a lost state would not show.
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-5, 1, len(parameter))
    model.save_pretrained(folder, max_shard_size=max_shard_size)


def load_model(model, vocab_size=None, kind=None, **config):
    architecture = AutoConfig.from_pretrained(model).architectures[0]
    kinds = dict.fromkeys(["ForCausalLM", "LMHeadModel"], AutoModelForCausalLM)
    kinds["ForConditionalGeneration"] = AutoModelForImageTextToText
    kinds["ForSequenceClassification"] = AutoModelForSequenceClassification
    kinds["ForTokenClassification"] = AutoModelForTokenClassification
    kind = kind or next((kind for ending, kind in kinds.items() if architecture.endswith(ending)), AutoModel)
    # Only the eager attention has soft caps.
    attention = "eager" if architecture.startswith("Gemma2") else None
    loaded = kind.from_pretrained(
        model, dtype=torch.float32, experts_implementation="eager", attn_implementation=attention, **config
    ).eval()
    if vocab_size:
        loaded.resize_token_embeddings(vocab_size, mean_resizing=False)
    return loaded


def every_projection(family):
    """The LoraConfig arguments that adapt all that a tiny decoder has."""
    if family in ("mixtral", "granitemoe", "qwen2_moe", "qwen3_moe"):
        router = "router.weight" if family == "granitemoe" else "mlp.gate.weight"
        return {
            "target_modules": ATTENTION + [*MLP, "shared_expert_gate"] * (family == "qwen2_moe"),
            "target_parameters": [router, "experts.gate_up_proj", "experts.down_proj"],
        }
    if family not in RECENT | MULTIMODAL:
        return {"target_modules": "all-linear", "fan_in_fan_out": family == "gpt2"}
    with torch.device("meta"):
        config = AutoConfig.for_model(family, **COMMON | DECODERS[family])
        model = (AutoModelForImageTextToText if family in MULTIMODAL else AutoModelForCausalLM).from_config(
            config
        )
    linear = {
        name.rpartition(".")[2] for name, module in model.named_modules() if type(module) is torch.nn.Linear
    }
    stacked = r"(experts\.(gate_up|up|down)_proj|\w+\.(gate|router)\.weight)$"
    return {
        # PEFT refuses Nemotron-H's out_proj.
        "target_modules": sorted(linear - {"lm_head", "out_proj" * (family == "nemotron_h")}),
        "target_parameters": sorted(
            {found[0] for name, _ in model.named_parameters() if (found := re.search(stacked, name))}
        ),
    }


def write_adapter(folder, model, *, seed=0, spread=0.08, vocab_size=None, **lora_config):
    """Everything that training would change is changed at random, B included."""
    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 8} | (
        {} if "target_parameters" in lora_config else {"target_modules": "all-linear"}
    )
    return save_trained(
        folder, get_peft_model(load_model(model, vocab_size), LoraConfig(**defaults | lora_config)), spread
    )


def save_trained(folder, adapted, spread=0.08):
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += spread * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return folder
