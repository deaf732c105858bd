"""From one row of logits to a token."""

import math

import numpy as np
import torch
from torch import Tensor

from graft_server.kernels.interface import Narrowing


def keep_allowed(logits: Tensor, allowed: bytes) -> None:
    bits = np.unpackbits(np.frombuffer(allowed, np.uint8), count=len(logits), bitorder="little")
    logits.masked_fill_(torch.from_numpy(bits == 0).to(logits.device), -torch.inf)


def narrow(logits: Tensor, controls: Narrowing) -> None:
    # Shifted first, so that a tiny temperature cannot overflow. A GPU multiplies by its inverse.
    logits.sub_(logits.max()).div_(max(controls.temperature or 1, 1e-30))
    if 0 < controls.top_k < len(logits):
        _drop_below(logits, logits.topk(controls.top_k).values[-1])
    if 0 < controls.top_p < 1:
        ordered = logits.sort(descending=True).values
        short = (ordered.double().softmax(0).cumsum(0)[:-1] < controls.top_p).sum()
        _drop_below(logits, ordered[short])
    if controls.min_p:
        _drop_below(logits, math.log(controls.min_p))
    if 0 < controls.typical_p < 1:
        keep_typical(logits, controls.typical_p)


def keep_typical(logits: Tensor, mass: float) -> None:
    """Keeps the tokens whose surprise is nearest the entropy, until they hold `mass`."""
    logprobs = logits.log_softmax(0)
    probabilities = logprobs.exp()
    distances = (logprobs - (probabilities * logprobs).nansum()).abs()
    ordered, order = distances.sort()
    # A GPU's sums vary in their last bits, and every rank must keep the same tokens.
    short = (probabilities[order].double().cumsum(0)[:-1] < mass).sum(0, keepdim=True)
    logits.masked_fill_(distances > ordered[short], -torch.inf)


def pick(logits: Tensor, quantile: float) -> tuple[int, float, float]:
    normalizer = float(logits.double().logsumexp(0))
    if not math.isfinite(normalizer):
        return 0, math.nan, math.nan
    if quantile < 0:
        token = int(logits.argmax())
    else:
        mass = logits.double().softmax(0).cumsum(0)
        token = int(torch.searchsorted(mass, quantile * mass[-1], right=True))
    return token, float(logits[token]), normalizer


def _drop_below(logits: Tensor, floor: Tensor | float) -> None:
    logits.masked_fill_(logits < floor, -torch.inf)
