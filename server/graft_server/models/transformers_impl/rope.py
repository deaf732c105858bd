"""Gives each token the RoPE of its own request's length.

transformers takes the length from the last position in a pass, which would depend on the chunk, and on
the other requests in the batch.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import Adapter
from graft_server.models.transformers_impl.context_length import length_dependent_ropes


class RopeLengths:
    def __init__(self, model: Any, fixed_until: int) -> None:
        self._fixed_until = fixed_until
        # For runs of the pass's tokens: their length, or 1 if it has no effect, and how many they are.
        self._runs: list[tuple[int, int]] = []
        for module in length_dependent_ropes(model) if fixed_until else ():
            module.forward = partial(self._forward, module.forward)

    def begin(self, batch: ForwardBatch[Adapter]) -> None:
        """As in the native kernels, a token's length is its prompt's, or its position + 1 if that is more."""
        if self._fixed_until:
            rows = zip(batch.prompt_lens, batch.query_lens, strict=True)
            prompts = (prompt for prompt, tokens in rows for _ in range(tokens))
            lengths = (max(prompt, at + 1) for prompt, at in zip(prompts, batch.positions, strict=True))
            runs = groupby(length if length > self._fixed_until else 1 for length in lengths)
            self._runs = [(length, len(list(run))) for length, run in runs]

    def _forward(
        self, rotary: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        parts, zero = [], torch.zeros_like(position_ids[..., :1])
        pieces = position_ids.split([tokens for _, tokens in self._runs], dim=-1)
        for (length, _), positions in zip(self._runs, pieces, strict=True):
            # Dynamic RoPE keeps its longest length until it sees a short one.
            rotary(x, zero, *args, **kwargs)
            parts.append(rotary(x, torch.cat([positions, zero + length - 1], dim=-1), *args, **kwargs))
        if isinstance(parts[0], Tensor):
            return torch.cat([each[:, :-1] for each in parts], dim=1)
        return tuple(torch.cat([each[:, :-1] for each in table], dim=1) for table in zip(*parts, strict=True))
