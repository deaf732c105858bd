"""A family is a function from transformers' config to a `ModelSpec`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from graft_server.models.families import (
    bert,
    cohere,
    deepseek,
    gemma,
    gpt2,
    gpt_oss,
    granite,
    lfm,
    llama,
    nemotron,
    phi,
    qwen,
)
from graft_server.spec.model import ModelSpec

Family: TypeAlias = Callable[[Any], ModelSpec]


def _around(text: Family) -> Family:
    """The multimodal form. transformers loads it whole or as text alone, and ties by either config."""

    def family(config: Any) -> ModelSpec:
        spec = text(config.text_config)
        return replace(spec, tie_word_embeddings=bool(config.tie_word_embeddings or spec.tie_word_embeddings))

    return family


FAMILIES: dict[str, Family] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "ministral": llama.ministral,
    "mixtral": llama.mixtral,
    "smollm3": llama.smollm3,
    "ministral3": llama.ministral3,
    "mistral3": llama.mistral3,
    "olmo3": llama.olmo3,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "granitemoehybrid": granite.granite_moe_hybrid,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen2_moe": qwen.qwen2_moe,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen.qwen3_next,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_5": _around(qwen.qwen3_5),
    "qwen3_5_moe_text": qwen.qwen3_5_moe,
    "qwen3_5_moe": _around(qwen.qwen3_5_moe),
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3_text,
    "gemma3": gemma.gemma3,
    "gemma4_text": gemma.gemma4_text,
    "gemma4": _around(gemma.gemma4_text),
    "gemma4_unified_text": gemma.gemma4_unified_text,
    "gemma4_unified": _around(gemma.gemma4_unified_text),
    "gpt_oss": gpt_oss.gpt_oss,
    "nemotron_h": nemotron.nemotron_h,
    "lfm2": lfm.lfm2,
    "lfm2_moe": lfm.lfm2_moe,
    "deepseek_v3": deepseek.deepseek_v3,
    "glm4_moe": deepseek.glm4_moe,
    "phi": phi.phi,
    "phi3": phi.phi3,
    "cohere": cohere.cohere,
    "gpt2": gpt2.gpt2,
    "bert": bert.bert,
    "distilbert": bert.distilbert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
    "modernbert": bert.modernbert,
}
