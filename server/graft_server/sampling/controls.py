"""The rarer controls. Each changes one row of logits in place, so neighbours cannot matter."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graft_server.sampling.settings import Sampling, Watermark

WATERMARK_KEY = 15485863


def add_watermark(logits: Tensor, previous_token: int, watermark: Watermark) -> None:
    generator = torch.Generator(logits.device).manual_seed(WATERMARK_KEY * previous_token)
    order = torch.randperm(len(logits), generator=generator, device=logits.device)
    logits[order[: int(watermark.gamma * len(logits))]] += watermark.delta


def penalize_repetition(logits: Tensor, tokens: Sequence[int], penalty: float) -> None:
    seen = torch.tensor(tokens, device=logits.device)
    own = logits[seen]
    # An extreme penalty must not overflow into logits that are no distribution.
    logits[seen] = torch.where(own < 0, own * penalty, own / penalty).clamp(-1e9, 1e9)


def penalize_counts(logits: Tensor, tokens: Sequence[int], prompt_length: int, sampling: Sampling) -> None:
    counted = tokens[prompt_length:] if sampling.openai_penalties else tokens
    seen, counts = torch.unique(logits.new_tensor(counted, dtype=torch.long), return_counts=True)
    frequencies = counts if sampling.openai_penalties else counts / len(tokens)
    logits[seen] -= sampling.frequency_penalty * frequencies + sampling.presence_penalty


def add_bias(logits: Tensor, bias: Mapping[int, float]) -> None:
    known = {token: value for token, value in bias.items() if token < len(logits)}
    logits[list(known)] += logits.new_tensor(list(known.values()))


def keep_allowed(logits: Tensor, allowed: bytes) -> None:
    bits = np.unpackbits(np.frombuffer(allowed, np.uint8), count=len(logits), bitorder="little")
    logits.masked_fill_(torch.from_numpy(bits == 0).to(logits.device), -torch.inf)


def keep_typical(logits: Tensor, mass: float) -> None:
    """Keeps the tokens whose surprise is nearest the entropy, until they hold `mass`."""
    logprobs = logits.log_softmax(0)
    probabilities = logprobs.exp()
    distances = (logprobs - (probabilities * logprobs).nansum()).abs()
    ordered, order = distances.sort()
    short = (probabilities[order].cumsum(0)[:-1] < mass).sum()
    logits.masked_fill_(distances > ordered[short], -torch.inf)
