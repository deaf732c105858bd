"""The angles by which RoPE turns each position."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from graft_server.errors import RefusalError

# The others depend on the sequence's length.
FIXED_KINDS = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    amplitude: float

    def angles(self, positions: int) -> Tensor:
        """For each position, its cosines and then its sines; in float32, as transformers has them."""
        turns = torch.outer(torch.arange(positions).float(), torch.tensor(self.frequencies))
        return torch.cat([turns.cos(), turns.sin()], dim=1) * self.amplitude


def read_rope(config: Any, head_size: int) -> Rope:
    kind = config.rope_parameters["rope_type"]
    if kind not in FIXED_KINDS:
        raise RefusalError(
            f"RoPE scaling of type {kind!r} is not served. These are: {', '.join(FIXED_KINDS)}."
        )
    if kind == "default":
        exponents = torch.arange(0, head_size, 2).float() / head_size
        frequencies, amplitude = 1 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    else:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
    return Rope(tuple(frequencies.tolist()), amplitude)
