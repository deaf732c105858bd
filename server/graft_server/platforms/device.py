"""What this rank has to work with: its device, memory and threads."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from graft_common.errors import RefusalError
from graft_server.platforms.gpus import gpu_fault, survey_gpus

CGROUP = Path("/sys/fs/cgroup")
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def select_device(rank: int, wanted: str = "auto") -> torch.device:
    """A GPU that is there but cannot be used is refused: serving on the CPU would hide it."""
    if wanted == "cpu":
        return torch.device("cpu")
    survey = survey_gpus()
    if fault := gpu_fault(survey, rank, required=wanted == "cuda"):
        raise RefusalError(fault)
    return torch.device("cuda", rank) if survey.usable else torch.device("cpu")


def use_device(device: torch.device) -> None:
    """CUDA keeps a current device for each thread, and Triton launches on it."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def use_expandable_segments(device: torch.device) -> None:
    """Lets torch give back the pages of a freed adapter, whatever lies beside it.

    Otherwise it frees a segment only once all of it is unused, and adapters of mixed sizes outgrow their
    budget. Any settings of the user's own stay as they are.
    """
    if device.type != "cuda" or any(name in os.environ for name in ALLOCATOR_VARIABLES):
        return
    # NCCL would register a graph's buffers, which is known to end in illegal accesses with such segments.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        torch.empty(1, device=device)
    except RuntimeError:
        # Some virtual GPUs cannot map pages.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or "CPU")


def free_memory(device: torch.device, cgroup: Path = CGROUP) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = [psutil.virtual_memory().available]
    for folder, limit, used in ((cgroup, "max", "anon"), (cgroup / "memory", "limit_in_bytes", "total_rss")):
        # The usage files count the page cache too, which gives way when memory is needed.
        with suppress(OSError, ValueError, KeyError):
            usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            free.append(int((folder / f"memory.{limit}").read_text()) - int(usage[used]))
    return max(0, min(free))


def thread_count(ranks: int, cgroup: Path = CGROUP) -> int:
    """OMP_NUM_THREADS, or else an equal share of the cores that this container may use."""
    with suppress(KeyError, ValueError):
        return max(1, int(os.environ["OMP_NUM_THREADS"]))
    cores = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        cores.append(len(os.sched_getaffinity(0)))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(word) for file in files for word in (cgroup / file).read_text().split())
            if quota > 0:
                cores.append(math.ceil(quota / period))
    return max(1, min(cores) // ranks)
