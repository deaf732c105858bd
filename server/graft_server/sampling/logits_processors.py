"""The rarer logits processors. Each changes one row of logits in place, and reads nothing back from a GPU."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from graft_server.kernels.transfer import upload
from graft_server.sampling.params import SamplingParams, Watermark

WATERMARK_KEY = 15485863


def add_watermark(logits: Tensor, previous_token: int, watermark: Watermark) -> None:
    generator = torch.Generator(logits.device).manual_seed(WATERMARK_KEY * previous_token)
    order = torch.randperm(len(logits), generator=generator, device=logits.device)
    logits[order[: int(watermark.gamma * len(logits))]] += watermark.delta


def penalize_repetition(logits: Tensor, tokens: Sequence[int], penalty: float) -> None:
    seen = upload(torch.tensor(tokens), logits.device)
    own = logits[seen]
    # An extreme penalty must not overflow into logits that are no distribution.
    logits[seen] = torch.where(own < 0, own * penalty, own / penalty).clamp(-1e9, 1e9)


def penalize_counts(
    logits: Tensor, tokens: Sequence[int], prompt_length: int, params: SamplingParams
) -> None:
    counted = tokens[prompt_length:] if params.openai_penalties else tokens
    each_time = params.frequency_penalty / (1 if params.openai_penalties else len(tokens))
    counts = Counter(counted).items()
    add_bias(logits, {token: -each_time * count - params.presence_penalty for token, count in counts})


def add_bias(logits: Tensor, bias: Mapping[int, float]) -> None:
    width = len(logits)
    known = {token: value for token, value in bias.items() if token < width}
    tokens = upload(torch.tensor(list(known), dtype=torch.long), logits.device)
    logits[tokens] += upload(torch.tensor(list(known.values()), dtype=logits.dtype), logits.device)
