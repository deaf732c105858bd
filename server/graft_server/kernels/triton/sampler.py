"""Filters and samples logits, and keeps the tokens on the device for the next step."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graft_server.kernels.interface import DeviceSamples, LogitsFilter
from graft_server.kernels.reference import ReferenceKernels
from graft_server.kernels.transfer import download, upload
from graft_server.kernels.triton.batch import SharedState
from graft_server.kernels.triton.ops import sampling


class DeviceSampler:
    def __init__(self, shared: SharedState, fallback: ReferenceKernels | None) -> None:
        self._shared, self._fallback = shared, fallback
        # From one decode step to the next they seldom change, and are then not uploaded again.
        self._last_filters: tuple[list[LogitsFilter], Tensor] | None = None

    def apply_token_bitmask(self, logits: Tensor, masks: Mapping[int, bytes]) -> None:
        (self._fallback or sampling).apply_token_bitmask(logits, masks)

    def filter_logits(self, logits: Tensor, rows: Sequence[LogitsFilter]) -> None:
        if self._fallback:
            self._fallback.filter_logits(logits, rows)
            return
        if not self._last_filters or self._last_filters[0] != rows:
            self._last_filters = list(rows), sampling.filter_table(rows, logits.device)
        sampling.filter_logits(logits, rows, self._last_filters[1])

    def sample(self, logits: Tensor, quantiles: Sequence[float], keep_at: int | None) -> DeviceSamples:
        tokens = self._room_for_tokens(len(quantiles), keep_at)
        if self._fallback:
            samples = self._fallback.sample(logits, quantiles)
            tokens.copy_(torch.tensor([token for token, _, _ in samples()]))
            return DeviceSamples(tokens, samples)
        drawn = None
        if max(quantiles) >= 0:
            drawn = upload(torch.from_numpy(np.array(quantiles, np.float32)), logits.device)
        values = download(sampling.sample(logits, drawn, tokens))
        return DeviceSamples(
            tokens, lambda: [(int(token), logit, top + rest) for token, logit, top, rest in values()]
        )

    def _room_for_tokens(self, count: int, keep_at: int | None) -> Tensor:
        kept = self._shared.sampled_tokens
        if keep_at is None:
            return kept.new_empty(count)
        if len(kept) < keep_at + count:
            self._shared.sampled_tokens = kept = torch.cat([kept, kept.new_empty(keep_at + count)])
        return kept[keep_at : keep_at + count]
