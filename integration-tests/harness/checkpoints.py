"""Tiny random models and adapters, written by transformers and PEFT themselves.

Weights are large enough that a wrong layer shows, and sizes are odd so that nothing divides evenly.
"""

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForTokenClassification,
    PreTrainedTokenizerFast,
)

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
DECODER = {"intermediate_size": 101, "num_key_value_heads": 2, "max_position_embeddings": 4096}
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
DECODERS = {
    "llama": DECODER | {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
    "mistral": DECODER | {"sliding_window": 21, "head_dim": 20, "num_key_value_heads": 3},
    "mixtral": DECODER | EXPERTS,
    "granite": DECODER | GRANITE | {"num_key_value_heads": 1},
    "granitemoe": DECODER | GRANITE | EXPERTS | {"num_experts_per_tok": 3},
}
ENCODERS = {
    "bert": ENCODER,
    "xlm-roberta": ENCODER,
    "distilbert": {"hidden_dim": 101, "max_position_embeddings": 130},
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


def write_model(folder, family, *, labels=(), max_shard_size="1GB", **overrides):
    """An encoder with `labels` classifies tokens."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **COMMON | (DECODERS | ENCODERS).get(family, DECODER) | overrides)
    if labels:
        config.id2label = dict(enumerate(labels))
    kind = (
        AutoModelForTokenClassification
        if labels
        else AutoModel
        if family in ENCODERS
        else AutoModelForCausalLM
    )
    model = kind.from_config(config)
    for parameter in model.parameters():
        # Norms and biases start as ones and zeros, which would hide a mix-up.
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder


def load_model(model, vocab_size=None):
    architecture = AutoConfig.from_pretrained(model).architectures[0]
    kinds = {"ForCausalLM": AutoModelForCausalLM, "ForTokenClassification": AutoModelForTokenClassification}
    kind = next((kind for ending, kind in kinds.items() if architecture.endswith(ending)), AutoModel)
    loaded = kind.from_pretrained(model, dtype=torch.float32, experts_implementation="eager").eval()
    if vocab_size:
        loaded.resize_token_embeddings(vocab_size, mean_resizing=False)
    return loaded


def every_projection(family):
    """The LoraConfig arguments that adapt all that a tiny decoder has."""
    router = {"mixtral": "mlp.gate.weight", "granitemoe": "router.weight"}.get(family)
    if router:
        return {
            "target_modules": ATTENTION,
            "target_parameters": [router, "experts.gate_up_proj", "experts.down_proj"],
        }
    return {"target_modules": ATTENTION + MLP}


def write_adapter(folder, model, *, seed=0, spread=0.08, vocab_size=None, **lora_config):
    """Everything that training would change is changed at random, B included."""
    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 8} | (
        {} if "target_parameters" in lora_config else {"target_modules": "all-linear"}
    )
    adapted = get_peft_model(load_model(model, vocab_size), LoraConfig(**defaults | lora_config))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += spread * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return folder
