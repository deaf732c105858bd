"""What a bug report needs to know about torch, the devices and the kernels."""

from importlib.metadata import version

import torch

from graft_server.kernels.selection.selector import choose_kernels
from graft_server.platforms.device import device_name, free_memory, select_device, thread_count
from graft_server.platforms.gpus import gpu_fault, survey_gpus


def describe_environment() -> list[str]:
    cpu, survey = torch.device("cpu"), survey_gpus()
    fault = gpu_fault(survey, 0, required=False)
    device = cpu if fault else select_device(0)
    features = sorted(name for name, present in torch.cpu.get_capabilities().items() if present is True)
    lines = [
        f"torch: {version('torch')}, built for CUDA {torch.version.cuda or 'none'}",
        f"CPU: {device_name(cpu)}, {thread_count(1)} threads, {free_memory(cpu) / 2**30:.1f} GiB free",
        f"CPU features: {' '.join(features)}",
    ]
    for index in range(len(survey.usable)):
        gpu = torch.cuda.get_device_properties(index)
        lines.append(
            f"GPU {index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.1f} GiB, "
            f"{gpu.shared_memory_per_block_optin // 1024} KiB shared"
        )
    if survey.driver:
        lines.append("GPU driver: runs CUDA up to {}.{}".format(*survey.driver))
    if device.type == "cpu":
        lines.append(f"GPU: none is usable. {fault}" if fault else "GPU: none is usable")
    choice = choose_kernels("auto", device, torch.float32, threads=1)
    reason = (
        " ".join(choice.notices) or "It is the fastest that this device runs, and it agrees with plain torch."
    )
    return [*lines, f"Kernels: {choice.kernels.name}. {reason}"]
