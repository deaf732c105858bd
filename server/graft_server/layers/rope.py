"""How fast RoPE turns each pair of features, which for some kinds depends on the sequence's length."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from graft_common.errors import RefusalError
from graft_server.models.spec import Spec

KINDS = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    amplitude: float = 1
    # The longest sequence that the scaling is meant for, where max_position_embeddings may not say.
    reach: int = 0
    # The longest sequence that takes `frequencies`; zero if all do.
    fixed_until: int = 0
    # Longer ones all take these (LongRoPE), or else a base that grows with their length (dynamic).
    long_frequencies: tuple[float, ...] = ()
    base: float = 0
    growth: float = 0

    def table(self, longest: int) -> Tensor:
        """As the `turn` kernel takes it; in float32, as transformers computes it."""
        fixed = torch.tensor([self.frequencies])
        if not 0 < self.fixed_until < longest:
            return fixed
        return torch.cat([fixed.expand(self.fixed_until, -1), self._beyond(longest)])

    def _beyond(self, longest: int) -> Tensor:
        if self.long_frequencies:
            return torch.tensor([self.long_frequencies])
        width, lengths = 2 * len(self.frequencies), torch.arange(self.fixed_until, longest)[:, None] + 1
        stretch = self.growth * lengths / self.fixed_until - (self.growth - 1)
        return _frequencies(self.base * stretch ** (width / (width - 2)), width)


def length_regimes(ropes: Sequence[Rope]) -> tuple[int, bool]:
    """The longest prompt whose length has no effect, or zero; and whether all longer ones act alike."""
    varying = [rope for rope in ropes if rope.fixed_until]
    limits = {rope.fixed_until for rope in varying}
    return min(limits, default=0), len(limits) == 1 and all(rope.long_frequencies for rope in varying)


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
        return Rope(tuple(_frequencies(base, int(spec.head_size * spec.rope_share)).tolist()))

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


def _frequencies(base: Tensor | float, width: int) -> Tensor:
    return torch.reciprocal(base ** (torch.arange(0, width, 2).float() / width))
