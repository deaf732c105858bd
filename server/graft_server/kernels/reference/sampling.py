"""From one row of logits to a token."""

import math

import numpy as np
import torch
from torch import Tensor

from graft_server.kernels.interface import LogitsFilter


def apply_token_bitmask(logits: Tensor, token_bitmask: bytes) -> None:
    bits = np.unpackbits(np.frombuffer(token_bitmask, np.uint8), count=len(logits), bitorder="little")
    logits.masked_fill_(torch.from_numpy(bits == 0).to(logits.device), -torch.inf)


def filter_logits(logits: Tensor, settings: LogitsFilter) -> None:
    # Shifted first, so that a tiny temperature cannot overflow. A GPU multiplies by its inverse.
    logits.sub_(logits.max()).div_(max(settings.temperature or 1, 1e-30))
    if 0 < settings.top_k < len(logits):
        _drop_below(logits, logits.topk(settings.top_k).values[-1])
    if 0 < settings.top_p < 1:
        ordered = logits.sort(descending=True).values
        short = (ordered.double().softmax(0).cumsum(0)[:-1] < settings.top_p).sum()
        _drop_below(logits, ordered[short])
    if settings.min_p:
        _drop_below(logits, math.log(settings.min_p))
    if 0 < settings.typical_p < 1:
        keep_typical(logits, settings.typical_p)


def keep_typical(logits: Tensor, mass: float) -> None:
    """Keeps the tokens whose surprise is nearest the entropy, until they hold `mass`."""
    logprobs = logits.log_softmax(0)
    probabilities = logprobs.exp()
    distances = (logprobs - (probabilities * logprobs).nansum()).abs()
    ordered, order = distances.sort()
    # A GPU's sums vary in their last bits, and every rank must keep the same tokens.
    short = (probabilities[order].double().cumsum(0)[:-1] < mass).sum(0, keepdim=True)
    logits.masked_fill_(distances > ordered[short], -torch.inf)


def sample(logits: Tensor, quantile: float) -> tuple[int, float, float]:
    logsumexp = float(logits.double().logsumexp(0))
    if not math.isfinite(logsumexp):
        return 0, math.nan, math.nan
    if quantile < 0:
        token = int(logits.argmax())
    else:
        mass = logits.double().softmax(0).cumsum(0)
        token = int(torch.searchsorted(mass, quantile * mass[-1], right=True))
    return token, float(logits[token]), logsumexp


def _drop_below(logits: Tensor, floor: Tensor | float) -> None:
    logits.masked_fill_(logits < floor, -torch.inf)
