"""On PYTHONPATH, makes a shard note in KERNEL_CLOCK_FILE when each of its native programs ran."""

import os
import sys
import time
from pathlib import Path


def clock_kernels(file: Path) -> None:
    from graft_server.kernels.cpu.backend import NativeOp
    from graft_server.kernels.interface import Batch

    run, notes = NativeOp.__call__, file.open("a", buffering=1)

    def timed(self: NativeOp, batch: Batch) -> None:
        start = time.perf_counter()
        run(self, batch)
        print(start, time.perf_counter(), file=notes)

    NativeOp.__call__ = timed  # type: ignore[method-assign]


if "graft_server" in sys.orig_argv:
    clock_kernels(Path(os.environ["KERNEL_CLOCK_FILE"]))
