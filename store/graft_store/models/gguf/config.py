"""A GGUF file's metadata as transformers' config.json. What it cannot express is refused."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import LlamaFileType

from graft_common.errors import RefusalError
from graft_common.gguf.header import QUANTIZED_TYPES, ROPE_FACTORS, Header
from graft_common.gguf.names import IN_LAYERS, transformers_name

ORIGINAL = "Serve the original checkpoint, with --quantize q8 or q4."
MODEL_TYPES = {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}
GEMMA3_27B_LAYERS = 62
YARN_KEYS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


class Settings:
    """The architecture's own keys. One that nothing takes might change the answer, so it is refused."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self._prefix = f"{architecture}."
        self._left = {key: value for key, value in metadata.items() if key.startswith(self._prefix)}

    def get(self, key: str, default: Any = None) -> Any:
        return self._left.pop(self._prefix + key, default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if not isinstance(value, int) or value < 1:
            raise self.unserved(key, value)
        return value

    def expect(self, key: str, usual: Any) -> None:
        if (value := self.get(key, usual)) != usual:
            raise self.unserved(key, value)

    def require_all_taken(self) -> None:
        for key, value in self._left.items():
            raise self.unserved(key.removeprefix(self._prefix), value)

    def unserved(self, key: str, value: Any) -> RefusalError:
        what = f"lacks {self._prefix}{key}" if value is None else f"sets {self._prefix}{key} to {value!r:.60}"
        return RefusalError(f"The GGUF file {what}, which is not served. {ORIGINAL}")


def model_config(header: Header, rope_factors: Sequence[float]) -> dict[str, Any]:
    architecture, tensors = _architecture(header.metadata), header.tensors
    for name in sorted(tensors.keys() - {ROPE_FACTORS}):
        transformers_name(architecture, name)
    if "token_embd.weight" not in tensors:
        raise RefusalError("The GGUF file has no token_embd.weight, so it is no whole model. Use another.")
    settings = Settings(header.metadata, architecture)
    hidden_size, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_size = settings.size("attention.key_length", hidden_size // heads)
    settings.expect("attention.value_length", head_size)
    settings.expect("rope.dimension_count", head_size)
    settings.expect("attention.causal", True)
    settings.get("vocab_size")
    if not (epsilon := settings.get("attention.layer_norm_rms_epsilon")):
        raise settings.unserved("attention.layer_norm_rms_epsilon", epsilon)
    context = settings.size("context_length")
    config = {
        "model_type": MODEL_TYPES.get(architecture, architecture),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": settings.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": context,
        "rms_norm_eps": epsilon,
        "rope_parameters": _rope(settings, rope_factors, context),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        # transformers' defaults are those of another vocabulary.
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }
    if architecture == "gemma3":
        config |= _gemma3(settings, config)
    elif "blk.0.ffn_gate_inp.weight" in tensors:
        config |= _experts(settings, architecture)
    settings.expect("expert_count", 0)
    settings.expect("expert_used_count", 0)
    settings.require_all_taken()
    return config | _storage(header)


def _architecture(metadata: Mapping[str, Any]) -> str:
    if metadata.get("general.type") == "adapter":
        raise RefusalError(
            "The GGUF file is an adapter. Give its base model to --model-id, and the adapter in PEFT's "
            "format to --adapter-id."
        )
    architecture = str(metadata.get("general.architecture"))
    if architecture == "clip":
        raise RefusalError(
            "The GGUF file is a vision tower (mmproj), without a language model. For text, name the model's "
            "other GGUF file. For images, serve the original checkpoint."
        )
    if architecture not in IN_LAYERS:
        raise RefusalError(
            f"The architecture {architecture!r} is not served from GGUF. These are: {', '.join(IN_LAYERS)}. "
            + ORIGINAL
        )
    return architecture


def _rope(settings: Settings, factors: Sequence[float], context: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", 1e4)}
    factor = settings.get("rope.scaling.factor") or settings.get("rope.scale_linear") or 1.0
    kind = settings.get("rope.scaling.type", "linear" if factor != 1 else "none")
    trained = settings.get("rope.scaling.original_context_length", context)
    settings.get("rope.scaling.finetuned")
    if kind not in (("none",) if factors else ("none", "linear", "yarn")):
        raise settings.unserved("rope.scaling.type", kind)
    if factors:
        # LongRoPE is transformers' one way to state a divisor for each frequency.
        divisors = dict.fromkeys(["short_factor", "long_factor"], factors)
        unchanging = {"original_max_position_embeddings": context, "factor": 1.0, "attention_factor": 1.0}
        return rope | {"rope_type": "longrope"} | divisors | unchanging
    if kind == "yarn":
        stated = {name: settings.get(f"rope.scaling.{key}") for key, name in YARN_KEYS.items()}
        rope |= {name: value for name, value in stated.items() if value is not None}
        rope["original_max_position_embeddings"] = trained
    return rope if kind == "none" else rope | {"rope_type": kind, "factor": factor}


def _experts(settings: Settings, architecture: str) -> dict[str, Any]:
    count, used = settings.size("expert_count"), {"num_experts_per_tok": settings.size("expert_used_count")}
    if architecture == "llama":
        return used | {"model_type": "mixtral", "num_local_experts": count}
    size = settings.size("expert_feed_forward_length")
    return used | {"num_experts": count, "moe_intermediate_size": size, "norm_topk_prob": True}


def _gemma3(settings: Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    layers, window = config["num_hidden_layers"], settings.get("attention.sliding_window")
    pattern = settings.get("attention.sliding_window_pattern", 6)
    slides = pattern if isinstance(pattern, list) else [(layer + 1) % pattern for layer in range(layers)]
    local_rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", 1e4)}
    # The file does not say that the largest model scales its attention otherwise.
    is_27b = layers == GEMMA3_27B_LAYERS
    return {
        "sliding_window": window,
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local_rope},
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
        "query_pre_attn_scalar": (
            config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
        ),
    }


def _storage(header: Header) -> dict[str, Any]:
    parameters: Counter[str] = Counter()
    for each in header.tensors.values():
        parameters[each.type] += math.prod(each.shape)
    ((commonest, _),) = parameters.most_common(1)
    quantized = {kind: parameters[kind] for kind in QUANTIZED_TYPES if kind in parameters}
    if not quantized:
        return {"dtype": {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}[commonest]}
    stated = header.metadata.get("general.file_type")
    name = next((each.name.removeprefix("MOSTLY_") for each in LlamaFileType if each == stated), commonest)
    return {
        "dtype": "bfloat16",
        "quantization_config": {"quant_method": "gguf", "file_type": name, "parameters": quantized},
    }
