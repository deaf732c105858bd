"""On PYTHONPATH, makes a shard note in KERNEL_CLOCK_FILE when each of its native programs ran."""

import os
import sys
import time
from pathlib import Path


def clock_kernels(file: Path) -> None:
    from graft_server.kernels.cpu.backend import NativeOp
    from graft_server.kernels.cpu.native import Batch

    run, notes = NativeOp.__call__, file.open("a", buffering=1)
    lines: list[tuple[float, float]] = []

    def timed(self: NativeOp, batch: Batch) -> None:
        start = time.perf_counter()
        run(self, batch)
        lines.append((start, time.perf_counter()))
        # Seldom, since the writing would count as the step's overhead.
        if len(lines) == 32:
            notes.write("".join(f"{begun} {ended}\n" for begun, ended in lines))
            lines.clear()

    NativeOp.__call__ = timed  # type: ignore[method-assign]


if "graft_server" in sys.orig_argv:
    clock_kernels(Path(os.environ["KERNEL_CLOCK_FILE"]))
