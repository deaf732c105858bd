"""Replays decoding steps as CUDA graphs.

A graph is captured for a number of rows and for the sites that adapters may change. All else about a
step reaches it through tables at a fixed address, padded to that number of rows. Without a GPU
nothing is captured, and a replay runs the same op on the same tables.
"""

from collections.abc import Callable
from functools import partial

import torch

from graft_common.errors import RefusalError, first_line
from graft_server.kernels.interface import Op
from graft_server.kernels.triton.batch import Device, StepBatch

EVERY_SITE = -1


def graph_sizes(most_rows: int) -> list[int]:
    usual = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, most_rows, 32)]
    return [*(size for size in usual if size < most_rows), most_rows]


class Graphs:
    def __init__(self, op: Op, device: Device, most_rows: int, most_rank: int, expert_sites: int) -> None:
        self._op = op
        self._most_rank = most_rank
        self._sizes = graph_sizes(most_rows)
        # Each launch costs time even with nothing to do, so steps without adapters have graphs without them.
        self._reaches = list(dict.fromkeys([0, ~expert_sites, EVERY_SITE]))
        self._tables = {size: StepBatch([], device).write_tables(padded_to=size) for size in self._sizes}
        self._replays: dict[tuple[int, int], Callable[[], None]] = {}
        recorder = _Recorder() if device.device.type == "cuda" else None
        # The largest goes first, so that the others fit in its scratch memory.
        for size in reversed(self._sizes):
            for reach in reversed(self._reaches):
                blank = StepBatch([], device)
                blank.tokens, blank.sites, blank.rank = size, reach, most_rank
                blank.tables = self._tables[size]
                run = partial(op, blank)
                self._replays[size, reach] = recorder.capture(run) if recorder else run

    def __call__(self, batch: StepBatch) -> None:
        decodes = batch.has_its_blocks and all(len(row.tokens) == 1 for row in batch.rows)
        # All ranks must choose alike, or their collectives would differ in size.
        uneven = any(row.adapter and row.adapter.uneven for row in batch.rows)
        if not decodes or uneven or batch.tokens > self._sizes[-1] or batch.rank > self._most_rank:
            self._op(batch)
            return
        size = next(size for size in self._sizes if size >= batch.tokens)
        reach = next(reach for reach in self._reaches if not batch.sites & ~reach)
        batch.write_tables(padded_to=size, into=self._tables[size].whole)
        self._replays[size, reach]()


class _Recorder:
    """Captures graphs that share their scratch memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            # Kernels compile, and libraries take their memory, in a run that is not captured.
            run()
        try:
            # Other threads may go on calling CUDA, as NCCL's watchdog does.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                run()
        except RuntimeError as error:
            raise RefusalError(
                f"A CUDA graph cannot be captured ({first_line(error)}). Use --eager."
            ) from None
        return graph.replay
