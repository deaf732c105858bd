"""Reads each layer's RoPE from transformers' config."""

from dataclasses import replace
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from graft_common.errors import RefusalError
from graft_server.layers.rope import Rope, default_inv_freq
from graft_server.spec.model import Spec

KINDS = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")


def read_ropes(config: Any, spec: Spec) -> tuple[Rope, ...]:
    """One for each layer."""
    if "rope_type" in config.rope_parameters:
        return (_read_rope(config, spec, None),) * spec.layers
    by_type = {kind: _read_rope(config, spec, kind) for kind in set(config.layer_types)}
    return tuple(by_type[kind] for kind in config.layer_types)


def _read_rope(config: Any, spec: Spec, layer_type: str | None) -> Rope:
    stated = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, base = stated["rope_type"], stated["rope_theta"]
    if kind not in KINDS:
        raise RefusalError(f"RoPE scaling of type {kind!r} is not served. These are: {', '.join(KINDS)}.")
    if kind == "default":
        return Rope(tuple(default_inv_freq(base, int(spec.head_size * spec.rope_share)).tolist()))

    def at(length: int | None) -> Rope:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
        return Rope(tuple(frequencies.tolist()), amplitude)

    rope, factor = at(None), stated.get("factor") or 1
    trained = stated.get("original_max_position_embeddings")
    if kind == "dynamic":
        trained = config.max_position_embeddings
        return replace(rope, reach=int(trained * factor), fixed_until=trained, base=base, growth=factor)
    if kind == "longrope":
        return replace(rope, fixed_until=trained, long_frequencies=at(trained + 1).frequencies)
    return replace(rope, reach=int(trained * factor)) if kind == "yarn" else rope
