"""A norm over groups of features that tensor parallel ranks have split among them."""

from collections.abc import Sequence

from torch import Tensor

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import ColumnRun, Op
from graft_server.layers.binder import Binder
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import ModelLayout


class SplitNorm:
    """Where a cut goes through a group, every rank gathers all features, and keeps its own of the result."""

    def __init__(
        self,
        modules: Sequence[str],
        group_size: int,
        partitions: Sequence[range],
        parallel: ParallelState,
        layout: ModelLayout,
    ) -> None:
        self._total, self._own = partitions[-1].stop, partitions[parallel.tp_rank]
        self._gathers = any(each.start % group_size or each.stop % group_size for each in partitions)
        self._place = layout.add_norm(modules, (self._total,), own=None if self._gathers else self._own)
        self._group_size, self._partitions, self._parallel = group_size, partitions, parallel

    def bind(self, binder: Binder, spec: ModelSpec, x: Tensor, first: int = 0) -> list[Op]:
        """In place, for this rank's features, which start at column `first`."""
        kernels, norm, width = binder.kernels, binder.norm(self._place, spec), len(self._own)
        if not self._gathers:
            return [kernels.qk_norm(x, range(first, first + width), self._group_size, norm)]
        whole = binder.buffer("gathered", self._total)
        return [
            self._parallel.all_gather(x[:, first : first + width], whole, self._partitions),
            kernels.qk_norm(whole, range(self._total), self._group_size, norm),
            kernels.copy_columns(whole, [ColumnRun(self._own.start, first, width)], x),
        ]
