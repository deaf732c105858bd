"""Chooses the back end, once: the first that suits the device and passes its self-test."""

import os
from dataclasses import dataclass

import torch

from graft_common.errors import RefusalError, first_line
from graft_server.kernels.cpu.backend import CpuKernels
from graft_server.kernels.cpu.variants import runnable_variants
from graft_server.kernels.interface import Kernels, opaque
from graft_server.kernels.reference import ReferenceKernels
from graft_server.kernels.selection.candidates import DeviceTraits, candidates
from graft_server.kernels.selection.self_test import self_test


@dataclass(frozen=True)
class BackendChoice:
    kernels: Kernels
    dtype: torch.dtype
    # Why a faster back end, or the wanted type, was passed over.
    notices: list[str]
    # What decides the sizes of a step's collectives, in which the ranks of a stage must agree.
    signature: str = ""


def read_traits(device: torch.device) -> DeviceTraits:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return DeviceTraits(
            (gpu.major, gpu.minor), gpu.shared_memory_per_block_optin, gpu.multi_processor_count, gpu.name
        )
    variants = tuple(runnable_variants(torch.cpu.get_capabilities()))
    return DeviceTraits(cpu_variants=variants, interpreted=os.environ.get("TRITON_INTERPRET") == "1")


def choose_kernels(
    wanted: str, device: torch.device, dtype: torch.dtype, threads: int, moe_kernel: str = "grouped"
) -> BackendChoice:
    """`auto` falls back until something works; a back end that was named works or is refused."""
    traits = read_traits(device)
    suited = candidates(wanted, traits, dtype)
    dtype, faults = suited.dtype, list[str]()

    for name in suited.names:
        if name == "reference":
            faults += ["The slower reference back end is used."] * bool(faults)
            return BackendChoice(opaque(ReferenceKernels(device, dtype)), dtype, faults + suited.notices)
        try:
            if name == "triton":
                return _triton(device, traits, dtype, moe_kernel, suited.notices)
            kernels = opaque(CpuKernels(name.removeprefix("cpu-"), dtype, threads))
            fault = self_test(kernels, dtype)
        except RefusalError:
            raise
        except Exception as error:
            fault = f"it does not run ({first_line(error)})"
        if fault is None:
            return BackendChoice(kernels, dtype, faults + suited.notices)
        faults.append(f"{name} is not used: {fault}.")
    raise RefusalError(f"{faults[0]} Reinstall Graft, or use --kernels auto.")


def _triton(
    device: torch.device, traits: DeviceTraits, dtype: torch.dtype, moe_kernel: str, notices: list[str]
) -> BackendChoice:
    from graft_server.kernels.selection.triton_setup import untested_setup

    setup = untested_setup(device, traits, dtype).tested()
    # These decide which steps are padded for a graph. Whether torch's two matmuls serve does not.
    signature = repr((setup.tiles.tensor_cores, sorted(setup.disabled - {"scaled_mm", "grouped_mm"})))
    return BackendChoice(setup.kernels(moe_kernel), dtype, [*setup.notices, *notices], signature)
