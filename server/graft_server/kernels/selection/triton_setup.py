"""Sets the Triton back end up for a device. A kernel that fails its self-test is disabled alone."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from graft_common.errors import RefusalError
from graft_server.kernels.interface import Kernels, opaque
from graft_server.kernels.selection.candidates import DeviceTraits
from graft_server.kernels.selection.cases import LIKE_A_MODEL, SMALL, Cases, Sizes
from graft_server.kernels.selection.self_test import Case, self_test
from graft_server.kernels.triton.backend import TritonKernels
from graft_server.kernels.triton.kernel_names import KERNEL_NAMES, KernelName
from graft_server.kernels.triton.tiles import Tiles
from graft_server.kernels.triton.tuning import Tuning

DISABLED_VARIABLE, TUNING_VARIABLE = "GRAFT_DISABLED_KERNELS", "GRAFT_GPU_TUNING"

_QUANTIZED: list[Case] = [Cases.int4_linear, Cases.nf4_linear, Cases.fp8_linear]
_ATTENTION: list[Case] = [Cases.attention, Cases.windowed_fp8_attention]
# While a kernel is tested, all others are disabled, so that a fault is its own.
CASES: dict[KernelName, list[Case]] = {
    "embedding": [Cases.embedding],
    "norm": [Cases.norm],
    "activation": [Cases.activation],
    "rope": _ATTENTION,
    "decode_attention": [*_ATTENTION, Cases.capped_attention],
    "prefill_attention": [*_ATTENTION, Cases.capped_attention],
    "sdpa": _ATTENTION,
    "cublas": [Cases.linear],
    "matmul": [Cases.linear, Cases.experts],
    "quantized_matmul": _QUANTIZED,
    "dequantize": _QUANTIZED,
    "scaled_mm": [Cases.fp8_linear],
    "lora": [Cases.lora, Cases.experts_with_lora],
    "routing": [Cases.experts_with_lora],
    "grouped_mm": [Cases.experts],
    "convolution": [Cases.convolution],
    "scan": [Cases.delta_rule, Cases.mamba2],
    "sampling": [Cases.sampling],
}


class DeviceLostError(RefusalError):
    """After an illegal access, every CUDA call of the process fails, so nothing can replace the kernel."""

    def __init__(self, kernel: KernelName, fault: str) -> None:
        self.setting = ",".join(sorted({kernel, *_disabled_by_user()}))
        super().__init__(
            f"The GPU kernel {kernel} left the GPU unusable in its self-test: {fault}. "
            f"Start again with {DISABLED_VARIABLE}={self.setting}, and slower code replaces it."
        )


@dataclass(frozen=True)
class TritonSetup:
    device: torch.device
    tiles: Tiles
    disabled: frozenset[KernelName]
    notices: tuple[str, ...] = ()

    def kernels(self, moe_kernel: str = "grouped") -> Kernels:
        return opaque(TritonKernels(self.device, self.tiles, self.disabled, moe_kernel))

    def tested(self) -> "TritonSetup":
        """With the kernels that fail disabled too."""
        failed: dict[str, list[KernelName]] = {}
        sizes = SMALL if self.tiles.interpreted else LIKE_A_MODEL
        for name in KERNEL_NAMES:
            if name in self.disabled:
                continue
            disabled = self.disabled.union(*failed.values())
            if fault := self.fault_of(name, disabled, sizes):
                if not _is_usable(self.device):
                    raise DeviceLostError(name, fault)
                failed.setdefault(fault, []).append(name)
        notices = [
            f"Slower code replaces the GPU kernel{'s' * (len(names) > 1)} {', '.join(names)}: {fault}."
            for fault, names in failed.items()
        ]
        return replace(
            self, disabled=self.disabled.union(*failed.values()), notices=(*self.notices, *notices)
        )

    def fault_of(self, name: KernelName, disabled: frozenset[KernelName], sizes: Sizes) -> str | None:
        enabled = {name}
        if name == "sdpa" and "decode_attention" not in disabled:
            # It takes only the long rows.
            enabled.add("decode_attention")
        # Whatever has been tuned, the cases must reach the kernel.
        tuning = replace(self.tiles.tuning, min_grouped_mm_rows=1)
        alone = TritonSetup(
            self.device, replace(self.tiles, tuning=tuning), frozenset(KERNEL_NAMES) - enabled
        )
        return self_test(alone.kernels(), self.tiles.dtype, CASES[name], sizes)


def untested_setup(device: torch.device, traits: DeviceTraits, dtype: torch.dtype) -> TritonSetup:
    tuning, notices = Tuning(), []
    if path := os.environ.get(TUNING_VARIABLE):
        tuning = Tuning.read(Path(path))
        if tuning.device != traits.name:
            notices.append(
                f"{TUNING_VARIABLE} has no effect: it is for {tuning.device}, not for {traits.name}."
            )
            tuning = Tuning()
    tensor_cores = not traits.lacks_bfloat16
    tiles = Tiles(
        dtype, traits.shared_memory, traits.interpreted, tensor_cores, traits.multiprocessors, tuning
    )
    return TritonSetup(
        device, tiles, frozenset(_unsuited(traits, dtype) | _disabled_by_user()), tuple(notices)
    )


def _is_usable(device: torch.device) -> bool:
    try:
        return bool(torch.ones(1, device=device))
    except RuntimeError:
        return False


def _unsuited(traits: DeviceTraits, dtype: torch.dtype) -> set[KernelName]:
    """Both write bfloat16. On other GPUs, torch's grouped matmul is a loop that waits for the device."""
    capability = traits.capability or (0, 0)
    suits: dict[KernelName, bool] = {
        "scaled_mm": capability >= (8, 9),
        "grouped_mm": capability[0] in (9, 10),
    }
    return {name for name, is_suited in suits.items() if not is_suited or dtype != torch.bfloat16}


def _disabled_by_user() -> set[KernelName]:
    names = set(os.environ.get(DISABLED_VARIABLE, "").replace(",", " ").split())
    if unknown := sorted(names.difference(KERNEL_NAMES)):
        raise RefusalError(
            f"{DISABLED_VARIABLE} names {unknown[0]}, which is no kernel. "
            f"Use some of: {', '.join(KERNEL_NAMES)}."
        )
    return {name for name in KERNEL_NAMES if name in names}
