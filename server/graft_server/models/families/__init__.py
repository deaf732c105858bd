"""A family is a function from transformers' config to a `ModelSpec`."""

from collections.abc import Callable
from typing import Any

from graft_server.models.families import bert, cohere, gemma, gpt2, llama, phi, qwen
from graft_server.spec.model import ModelSpec

FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "ministral": llama.ministral,
    "mixtral": llama.mixtral,
    "smollm3": llama.smollm3,
    "granite": llama.granite,
    "granitemoe": llama.granite_moe,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen2_moe": qwen.qwen2_moe,
    "qwen3_moe": qwen.qwen3_moe,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3_text,
    "gemma3": gemma.gemma3,
    "phi": phi.phi,
    "phi3": phi.phi3,
    "cohere": cohere.cohere,
    "gpt2": gpt2.gpt2,
    "bert": bert.bert,
    "distilbert": bert.distilbert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
}
