"""Copies between the host and a GPU that do not wait for the steps under way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def pinned(host: Tensor, device: torch.device) -> Tensor:
    """torch reuses pinned memory, and only once the copies from it have run."""
    return host.pin_memory() if device.type == "cuda" else host


def upload(host: Tensor, device: torch.device) -> Tensor:
    return pinned(host, device).to(device, non_blocking=True)


def upload_into(host: Tensor, target: Tensor) -> None:
    target.copy_(pinned(host, target.device), non_blocking=True)


def download(values: Tensor) -> Callable[[], list[Any]]:
    """Starts the copy. Calling the result waits for it, and for nothing that was launched later."""
    if not values.is_cuda:
        return values.tolist
    host = torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values, non_blocking=True)
    copied = torch.cuda.current_stream(values.device).record_event()

    def wait() -> list[Any]:
        copied.synchronize()
        return host.tolist()

    return wait
