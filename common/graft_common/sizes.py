"""Amounts of memory and disk: as people write them, and as the host has them."""

import contextlib
import math
from pathlib import Path

import psutil
import typer
from pydantic import ByteSize, TypeAdapter

MIB = 2**20
GIB = 2**30
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def parse_size(text: str | int) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except (ValueError, OverflowError):
        raise typer.BadParameter(f"{text!r} is not a size such as 950MiB or 2GB.") from None


def format_bytes(count: int) -> str:
    if 0 < count < MIB:
        return f"{math.ceil(count / 1024)} KiB"
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{math.ceil(count / MIB)} MiB"


def host_memory_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    for file in CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No such cgroup, or "max".
            limits.append(int(Path(file).read_text()))
    return min(limits)
