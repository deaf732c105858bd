"""Replays small steps as CUDA graphs, whether they decode, verify drafts or hold a short prefill.

A graph is captured for a number of tokens and for the modules that adapters may change. All else about a
step reaches it through tables at a fixed address, padded to that number of entries. Without a GPU
nothing is captured, and a replay runs the same op on the same tables.
"""

from collections.abc import Callable
from functools import partial

import torch

from graft_common.errors import RefusalError, first_line
from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import BackendOp
from graft_server.kernels.triton.batch import SharedState, TritonBatch

ALL_MODULES = -1
# A graph attends in short spans, each of which reads all of its keys. Beyond this many prefill tokens
# times their keys, that is expected to cost more than the launches that the graph saves.
MAX_PREFILL_SCORES = 2**20


def graph_sizes(max_rows: int) -> list[int]:
    usual = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, max_rows, 64)]
    return [*(size for size in usual if size < max_rows), max_rows]


class CudaGraphRunner:
    def __init__(
        self,
        op: BackendOp[TritonBatch],
        shared: SharedState,
        max_rows: int,
        max_rank: int,
        expert_modules: int,
    ) -> None:
        self._op = op
        self._max_rank = max_rank
        # Without tensor cores, a prefill needs the kernels that no graph can hold.
        self._max_prefill_scores = MAX_PREFILL_SCORES if shared.tiles.tensor_cores else 0
        self._sizes = graph_sizes(max_rows)
        # Each launch costs time even with nothing to do, so steps without adapters have graphs without them.
        self._module_masks = list(dict.fromkeys([0, ~expert_modules, ALL_MODULES]))
        self._tables = {
            size: TritonBatch(ForwardBatch(), shared).write_tables(padded_to=size) for size in self._sizes
        }
        self._replays: dict[tuple[int, int], Callable[[], None]] = {}
        capturer = _GraphCapturer() if shared.device.type == "cuda" else None
        # The largest goes first, so that the others fit in its scratch memory.
        for size in reversed(self._sizes):
            for mask in reversed(self._module_masks):
                run = partial(op, TritonBatch.for_graph(shared, self._tables[size], mask, max_rank))
                self._replays[size, mask] = capturer.capture(run) if capturer else run

    def __call__(self, batch: TritonBatch) -> None:
        fits = batch.num_tokens <= self._sizes[-1] and batch.rank <= self._max_rank
        # All ranks must choose alike, or their collectives would differ in size.
        if not fits or batch.uneven or not self._suits_attention(batch):
            self._op(batch)
            return
        size = next(size for size in self._sizes if size >= batch.num_tokens)
        mask = next(mask for mask in self._module_masks if not batch.module_mask & ~mask)
        batch.write_tables(padded_to=size, into=self._tables[size])
        self._replay(size, mask)

    def _replay(self, size: int, module_mask: int) -> None:
        self._replays[size, module_mask]()

    def _suits_attention(self, batch: TritonBatch) -> bool:
        return batch.has_its_blocks and sum(batch.prefill_scores) <= self._max_prefill_scores


class _GraphCapturer:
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
