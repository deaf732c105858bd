"""How long a model's context is, and from which length on its RoPE depends on the sequence's length."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from graft_common.errors import RefusalError

STATED_LENGTHS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "seq_length")
# For ALiBi and recurrent models, which have no limit of their own.
UNSTATED_LENGTH = 8192


@dataclass(frozen=True)
class ContextLength:
    max_positions: int
    # The longest sequence whose length has no effect, or zero; and whether all longer ones act alike.
    rope_fixed_until: int = 0
    rope_has_two_regimes: bool = False


def read_context_length(model: Any) -> ContextLength:
    config = model.config.get_text_config(decoder=True)
    stated = (getattr(config, name, None) for name in STATED_LENGTHS)
    trained = next((each for each in stated if isinstance(each, int) and each > 0), UNSTATED_LENGTH)
    for name, module in model.named_modules():
        # RoBERTa's positions start after the padding's.
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx:
            trained = min(trained, module.num_embeddings - module.padding_idx - 1)
    if getattr(config, "use_dynamic_ntk", False):
        # Beyond this, Qwen keeps one RoPE base in its module for all requests.
        return ContextLength(min(trained, config.seq_length))

    ropes = getattr(config, "rope_parameters", None) or {}
    longest, limits = trained, {}
    scales_rope = model.is_remote_code() or any(hasattr(each, "rope_type") for each in model.modules())
    for rope in [each for each in ropes.values() if isinstance(each, dict)] or [ropes]:
        kind, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor") or 1
        if kind not in (None, "default") and not scales_rope:
            raise RefusalError(
                f"transformers does not scale RoPE for {config.model_type}, and the config asks for {kind} "
                "scaling. Unset ROPE_SCALING, or remove rope_scaling from config.json."
            )
        original = rope.get("original_max_position_embeddings") or getattr(
            config, "original_max_position_embeddings", trained
        )
        if kind == "dynamic":
            longest, limits[kind, trained] = max(longest, int(trained * factor)), trained
        elif kind in ("longrope", "su"):
            limits["longrope", original] = original
        elif kind == "yarn":
            longest = max(longest, int(original * factor))
    if not limits:
        return ContextLength(longest)
    fixed_until = min(limits.values())
    if not length_dependent_ropes(model):
        return ContextLength(fixed_until)
    return ContextLength(longest, fixed_until, list(limits) == [("longrope", fixed_until)])


def length_dependent_ropes(model: Any) -> list[Any]:
    """The modules that follow transformers' convention, and so can be told each request's length."""
    kinds = {module: str(getattr(module, "rope_type", "")) for module in model.modules()}
    return [module for module, kind in kinds.items() if "dynamic" in kind or "longrope" in kind]
