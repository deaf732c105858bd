"""Picks the back end, once, from what the device can do."""

from dataclasses import dataclass

import torch

from graft_server.errors import RefusalError, first_line
from graft_server.kernels.cpu.backend import CpuKernels
from graft_server.kernels.cpu.variants import runnable_variants
from graft_server.kernels.interface import Kernels
from graft_server.kernels.reference import ReferenceKernels
from graft_server.kernels.trial import find_disagreement


@dataclass(frozen=True)
class Choice:
    kernels: Kernels
    # Why a faster back end was passed over.
    notices: list[str]


def choose_kernels(wanted: str, device: torch.device, dtype: torch.dtype, threads: int) -> Choice:
    """`auto` falls back until something works; a back end that was named works or is refused."""
    runnable = runnable_variants(torch.cpu.get_capabilities()) if device.type == "cpu" else []
    variants = [variant for variant in runnable if wanted in ("auto", "cpu", f"cpu-{variant}")]
    if not variants and wanted not in ("auto", "reference"):
        names = ["auto", *["cpu"] * bool(runnable), *(f"cpu-{variant}" for variant in runnable), "reference"]
        raise RefusalError(f"--kernels {wanted} cannot run on this device. Use one of: {', '.join(names)}.")

    notices: list[str] = []
    for variant in variants:
        try:
            kernels = CpuKernels(variant, dtype, threads)
            fault = find_disagreement(kernels, dtype)
        except ImportError as error:
            fault = f"it does not load ({first_line(error)})"
        if fault is None:
            return Choice(kernels, notices)
        notices.append(f"cpu-{variant} is not used: {fault}.")

    if wanted not in ("auto", "reference"):
        raise RefusalError(f"{notices[0]} Reinstall Graft, or use --kernels auto.")
    if wanted == "auto":
        notices.append("No native kernels suit this device, so the slower reference back end is used.")
    return Choice(ReferenceKernels(device, dtype), notices)
