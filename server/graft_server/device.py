"""What this rank has to work with: its device, memory and threads."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from graft_server.errors import RefusalError

CGROUP = Path("/sys/fs/cgroup")


def pick_device(rank: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if rank >= torch.cuda.device_count():
        raise RefusalError(
            f"Each shard needs a GPU, and {torch.cuda.device_count()} are visible. Lower --num-shard."
        )
    return torch.device("cuda", rank)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or "CPU")


def usable_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """float32 stands in for bfloat16 on a GPU without it: float16 would overflow in some models."""
    lacks_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float32 if dtype == torch.bfloat16 and lacks_bfloat16 else dtype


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
