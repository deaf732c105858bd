"""The rarer logits processors. They change logits in place, and read nothing back from a GPU.

All but the watermark take every row at once, so their launches do not grow with the batch.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from graft_server.kernels.transfer import upload
from graft_server.sampling.params import Watermark
from graft_server.sampling.position import SamplingPosition
from graft_server.sampling.token_rules import banned_tokens, closing_token

WATERMARK_KEY = 15485863
# Finite, so that where a grammar forbids the token for now, the others keep their order.
FORCING_BIAS = 1e4


def apply_processors(logits: Tensor, positions: Mapping[int, SamplingPosition], watermark: Watermark) -> None:
    """`positions` is by row."""
    repeating: dict[int, SamplingPosition] = {}
    penalties: dict[int, Mapping[int, float]] = {}
    biases: dict[int, Mapping[int, float]] = {}
    bans: dict[int, Mapping[int, float]] = {}
    closings: dict[int, Mapping[int, float]] = {}
    allowed: dict[int, Collection[int]] = {}
    for row, position in positions.items():
        params = position.params
        if params.watermark:
            _add_watermark(logits[row], position.tokens[-1], watermark)
        if params.repetition_penalty not in (0, 1):
            repeating[row] = position
        if params.frequency_penalty or params.presence_penalty:
            penalties[row] = _count_penalties(position)
        if params.logit_bias:
            biases[row] = params.logit_bias
        if (params.min_tokens or params.bad_words) and (banned := banned_tokens(position)):
            bans[row] = dict.fromkeys(banned, -math.inf)
        if params.thinking_budget and (token := closing_token(position, params.thinking_budget)) is not None:
            closings[row] = {token: FORCING_BIAS}
        if params.allowed_tokens:
            allowed[row] = params.allowed_tokens
    if repeating:
        _penalize_repetition(logits, repeating)
    # One after another, since a token may be in several.
    for each in filter(None, (penalties, biases, bans, closings)):
        _add_biases(logits, each)
    if allowed:
        _keep_only(logits, allowed)


def _keep_only(logits: Tensor, tokens: Mapping[int, Collection[int]]) -> None:
    places, _ = _upload_entries(logits, tokens, np.zeros(sum(map(len, tokens.values())), np.float32))
    kept = logits.take(places)
    logits.index_fill_(0, upload(torch.tensor(list(tokens)), logits.device), -math.inf)
    logits.view(-1)[places] = kept


def _add_watermark(logits: Tensor, previous_token: int, watermark: Watermark) -> None:
    generator = torch.Generator(logits.device).manual_seed(WATERMARK_KEY * previous_token)
    order = torch.randperm(len(logits), generator=generator, device=logits.device)
    logits[order[: int(watermark.gamma * len(logits))]] += watermark.delta


def _penalize_repetition(logits: Tensor, positions: Mapping[int, SamplingPosition]) -> None:
    tokens = {row: each.tokens for row, each in positions.items()}
    of_rows = np.array([each.params.repetition_penalty for each in positions.values()], np.float32)
    places, penalties = _upload_entries(logits, tokens, of_rows.repeat(list(map(len, tokens.values()))))
    own = logits.take(places)
    # An extreme penalty must not overflow into logits that are no distribution.
    logits.view(-1)[places] = torch.where(own < 0, own * penalties, own / penalties).clamp(-1e9, 1e9)


def _count_penalties(position: SamplingPosition) -> dict[int, float]:
    params, tokens = position.params, position.tokens
    counted = tokens[position.prompt_length :] if params.openai_penalties else tokens
    each_time = params.frequency_penalty / (1 if params.openai_penalties else len(tokens))
    return {token: -each_time * count - params.presence_penalty for token, count in Counter(counted).items()}


def _add_biases(logits: Tensor, biases: Mapping[int, Mapping[int, float]]) -> None:
    values = np.fromiter(chain.from_iterable(each.values() for each in biases.values()), np.float32)
    places, amounts = _upload_entries(logits, biases, values)
    logits.view(-1)[places] = logits.take(places) + amounts


def _upload_entries(
    logits: Tensor,
    tokens: Mapping[int, Collection[int]],
    values: np.ndarray[tuple[int, ...], np.dtype[np.float32]],
) -> tuple[Tensor, Tensor]:
    """Where each row's tokens lie among all logits, and their values. A token without a logit is left out."""
    width, counts = logits.shape[1], list(map(len, tokens.values()))
    columns = np.fromiter(chain.from_iterable(tokens.values()), np.int64, len(values))
    places = np.array(list(tokens), np.int64).repeat(counts) * width + columns
    exists, device = (columns >= 0) & (columns < width), logits.device
    return upload(torch.from_numpy(places[exists]), device), upload(torch.from_numpy(values[exists]), device)
