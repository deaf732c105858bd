"""This rank's place among the others, and the collectives between them."""

import os
import socket
import sys
from dataclasses import dataclass, field
from datetime import timedelta
from urllib.parse import urlsplit

import torch
from torch import Tensor, distributed
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from graft_server.kernels.interface import Batch, Op

# Ranks meet after loading, which takes some nodes much longer than others.
MEETING_TIME = timedelta(hours=1)


@dataclass(frozen=True)
class Meeting:
    """How a rank finds the others. The protocol's `LoadRequest` documents the fields."""

    rendezvous: str = ""
    interface: str = ""
    ranks_on_node: int = 1


@dataclass
class Ranks:
    """A stage's ranks split each of its layers, and all but `connect` and the hand-overs stay among them."""

    rank: int
    # Rank r has query heads [head_bounds[r], head_bounds[r + 1]).
    head_bounds: tuple[int, ...]
    stage: int = 0
    # Stage s has layers [layer_bounds[s], layer_bounds[s + 1]). May be empty if there is one stage.
    layer_bounds: tuple[int, ...] = ()
    _group: distributed.ProcessGroup | None = field(default=None, init=False)

    @property
    def stages(self) -> int:
        return max(1, len(self.layer_bounds) - 1)

    @property
    def in_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def in_last_stage(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, total: int) -> range:
        return range(*self.layer_bounds[self.stage : self.stage + 2] or (total,))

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

    def connect(self, meeting: Meeting, device: torch.device) -> None:
        rank, size = self._rank_in(self.stage), self.stages * self.count
        if size == 1:
            return
        # Left alone, both listen on an address that other machines can reach.
        interface = meeting.interface or ("lo0" if sys.platform == "darwin" else "lo")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        backend = "nccl" if device.type == "cuda" else "gloo"
        store = _open_store(meeting.rendezvous, rank, size)
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
        if self.stages > 1 and self.count > 1:
            self._group, _ = distributed.new_subgroups(self.count)

    def take_over(self, states: Tensor) -> None:
        """From the stage before. Every rank of a stage has all of the states, so each has one partner."""
        distributed.recv(states, self._rank_in(self.stage - 1))

    def hand_over(self, states: Tensor) -> None:
        distributed.send(states, self._rank_in(self.stage + 1))

    def sum(self, buffer: Tensor) -> list[Op]:
        """Replaces each rank's part of a sum with the whole."""
        if self.count == 1:
            return []

        def run(batch: Batch) -> None:
            own = buffer[: batch.tokens]
            if own.is_cuda:
                distributed.all_reduce(own, group=self._group)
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
        distributed.all_gather(parts, own, group=self._group)
        return parts

    def _rank_in(self, stage: int) -> int:
        return stage * self.count + self.rank


def _open_store(rendezvous: str, rank: int, size: int) -> Store:
    if rendezvous.startswith("file://"):
        store = FileStore(rendezvous.removeprefix("file://"), size)
        store.set_timeout(MEETING_TIME)
        return store
    url = urlsplit(rendezvous)
    assert url.hostname and url.port
    listener = None
    if rank == 0:
        # Left alone, the store listens on every interface.
        family = socket.AF_INET6 if ":" in url.hostname else socket.AF_INET
        listener = socket.create_server((url.hostname, url.port), family=family).detach()
    return TCPStore(url.hostname, url.port, size, rank == 0, MEETING_TIME, master_listen_fd=listener)
