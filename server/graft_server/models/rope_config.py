"""Reads each layer's RoPE from transformers' config."""

from dataclasses import replace
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from graft_common.errors import RefusalError
from graft_server.layers.rope import Rope, default_inv_freq
from graft_server.spec.model import ModelSpec

KINDS = ("default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional")


def read_ropes(config: Any, spec: ModelSpec) -> tuple[Rope, ...]:
    """One for each layer."""
    # Given one RoPE for a model that has one for each type of layer, transformers adds those and uses them.
    if config.rope_parameters.keys().isdisjoint(getattr(config, "layer_types", None) or ()):
        return (_read_rope(config, spec, None),) * spec.num_layers
    by_type = {
        kind: _read_rope(config.per_layer_config[kind] if config.is_heterogeneous else config, spec, kind)
        for kind in set(config.layer_types)
    }
    return tuple(by_type[kind] for kind in config.layer_types)


def _read_rope(config: Any, spec: ModelSpec, layer_type: str | None) -> Rope:
    stated = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, base = stated["rope_type"], stated["rope_theta"]
    if kind not in KINDS:
        raise RefusalError(f"RoPE scaling of type {kind!r} is not served. These are: {', '.join(KINDS)}.")
    if kind == "default":
        head_size = config.head_dim if layer_type and hasattr(config, "head_dim") else spec.head_size
        return Rope(tuple(default_inv_freq(base, int(head_size * spec.partial_rotary_factor)).tolist()))

    def at(length: int | None) -> Rope:
        inv_freq, attention_scaling = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
        return Rope(tuple(inv_freq.tolist()), attention_scaling)

    rope, factor = at(None), stated.get("factor") or 1
    trained = stated.get("original_max_position_embeddings")
    if kind == "dynamic":
        trained = config.max_position_embeddings
        return replace(
            rope, max_positions=int(trained * factor), fixed_until=trained, base=base, growth=factor
        )
    if kind == "longrope":
        return replace(rope, fixed_until=trained, long_inv_freq=at(trained + 1).inv_freq)
    return replace(rope, max_positions=int(trained * factor)) if kind == "yarn" else rope
