"""This rank's place among the others, and the collectives between them."""

import os
import sys
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from graft_server.kernels.interface import Batch, Op


@dataclass(frozen=True)
class Ranks:
    rank: int
    # Rank r has query heads [head_bounds[r], head_bounds[r + 1]).
    head_bounds: tuple[int, ...]

    @property
    def count(self) -> int:
        return len(self.head_bounds) - 1

    @property
    def heads(self) -> range:
        return range(self.head_bounds[self.rank], self.head_bounds[self.rank + 1])

    def shares(self, size: int) -> list[range]:
        return [
            range(size * rank // self.count, size * (rank + 1) // self.count) for rank in range(self.count)
        ]

    def share(self, size: int) -> range:
        return self.shares(size)[self.rank]

    def connect(self, rendezvous: str, device: torch.device) -> None:
        if self.count == 1:
            return
        # Left alone, gloo listens on whatever address the host's name resolves to.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, init_method=rendezvous, rank=self.rank, world_size=self.count)

    def sum(self, buffer: Tensor) -> list[Op]:
        """Replaces each rank's part of a sum with the whole."""
        if self.count == 1:
            return []

        def run(batch: Batch) -> None:
            own = buffer[: batch.tokens]
            if own.is_cuda:
                distributed.all_reduce(own)
                return
            # gloo's own reduction picks its order by the buffer's size, and so by the batch.
            first, *others = self._gather(own)
            own.copy_(first)
            for other in others:
                own += other

        return [run]

    def join_columns(self, part: Tensor, whole: Tensor) -> Op:
        """Fills `whole` from each rank's share of its columns."""
        shares = self.shares(whole.shape[1])
        padded = part.new_zeros(len(part), max(map(len, shares)))

        def run(batch: Batch) -> None:
            padded[: batch.tokens, : part.shape[1]] = part[: batch.tokens]
            for share, columns in zip(shares, self._gather(padded[: batch.tokens]), strict=True):
                whole[: batch.tokens, share.start : share.stop] = columns[:, : len(share)]

        return run

    def _gather(self, own: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(own) for _ in range(self.count)]
        distributed.all_gather(parts, own)
        return parts
