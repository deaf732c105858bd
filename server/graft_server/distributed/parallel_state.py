"""This rank's place among the others, and the collectives between them."""

import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from urllib.parse import urlsplit

import torch
from torch import Tensor, distributed
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from graft_server.kernels.interface import Batch, Op

# Ranks meet after loading, which takes some nodes much longer than others.
RENDEZVOUS_TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True)
class Rendezvous:
    """How a rank finds the others. The protocol's `LoadRequest` documents the fields."""

    url: str = ""
    interface: str = ""


@dataclass
class ParallelState:
    """The ranks of a pipeline stage are one tensor-parallel group. Collectives stay within it."""

    tp_rank: int
    # Rank r has query heads [head_bounds[r], head_bounds[r + 1]).
    head_bounds: tuple[int, ...]
    pp_rank: int = 0
    # Stage s has layers [layer_bounds[s], layer_bounds[s + 1]). May be empty if there is one stage.
    layer_bounds: tuple[int, ...] = ()
    _group: distributed.ProcessGroup | None = field(default=None, init=False)

    @property
    def pp_size(self) -> int:
        return max(1, len(self.layer_bounds) - 1)

    @property
    def is_first_stage(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    def layers(self, total: int) -> range:
        return range(*self.layer_bounds[self.pp_rank : self.pp_rank + 2] or (total,))

    @property
    def tp_size(self) -> int:
        return len(self.head_bounds) - 1

    @property
    def heads(self) -> range:
        return range(self.head_bounds[self.tp_rank], self.head_bounds[self.tp_rank + 1])

    def partitions(self, size: int) -> list[range]:
        return [
            range(size * rank // self.tp_size, size * (rank + 1) // self.tp_size)
            for rank in range(self.tp_size)
        ]

    def partition(self, size: int) -> range:
        return self.partitions(size)[self.tp_rank]

    def connect(self, rendezvous: Rendezvous, device: torch.device) -> None:
        rank, size = self._rank_in(self.pp_rank), self.pp_size * self.tp_size
        if size == 1:
            return
        # Left alone, both listen on an address that other machines can reach.
        interface = rendezvous.interface or ("lo0" if sys.platform == "darwin" else "lo")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        backend = "nccl" if device.type == "cuda" else "gloo"
        store = _open_store(rendezvous.url, rank, size)
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
        if self.pp_size > 1 and self.tp_size > 1:
            self._group, _ = distributed.new_subgroups(self.tp_size)

    def recv_hidden_states(self, states: Tensor) -> None:
        """From the stage before. Every rank of a stage has all of the states, so each has one partner."""
        distributed.recv(states, self._rank_in(self.pp_rank - 1))

    def send_hidden_states(self, states: Tensor) -> None:
        distributed.send(states, self._rank_in(self.pp_rank + 1))

    def all_reduce(self, buffer: Tensor) -> list[Op]:
        """Replaces each rank's part of a sum with the whole."""
        if self.tp_size == 1:
            return []

        def run(batch: Batch) -> None:
            own = buffer[: batch.num_tokens]
            if own.is_cuda:
                distributed.all_reduce(own, group=self._group)
                return
            # gloo's own reduction picks its order by the buffer's size, and so by the batch.
            first, *others = self._gather(own)
            own.copy_(first)
            for other in others:
                own += other

        return [run]

    def all_gather(self, part: Tensor, whole: Tensor, partitions: Sequence[range] = ()) -> Op:
        """Fills `whole` from each rank's partition of its columns, which is the usual one unless given."""
        partitions = partitions or self.partitions(whole.shape[1])
        padding = max(map(len, partitions)) - part.shape[1]

        def run(batch: Batch) -> None:
            padded = torch.nn.functional.pad(part[: batch.num_tokens], (0, padding)).contiguous()
            for partition, columns in zip(partitions, self._gather(padded), strict=True):
                whole[: batch.num_tokens, partition.start : partition.stop] = columns[:, : len(partition)]

        return run

    def _gather(self, own: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(own) for _ in range(self.tp_size)]
        distributed.all_gather(parts, own, group=self._group)
        return parts

    def _rank_in(self, stage: int) -> int:
        return stage * self.tp_size + self.tp_rank


def _open_store(url: str, rank: int, size: int) -> Store:
    if url.startswith("file://"):
        store = FileStore(url.removeprefix("file://"), size)
        store.set_timeout(RENDEZVOUS_TIMEOUT)
        return store
    address = urlsplit(url)
    assert address.hostname and address.port
    listener = None
    if rank == 0:
        # Left alone, the store listens on every interface.
        family = socket.AF_INET6 if ":" in address.hostname else socket.AF_INET
        listener = socket.create_server((address.hostname, address.port), family=family).detach()
    return TCPStore(
        address.hostname, address.port, size, rank == 0, RENDEZVOUS_TIMEOUT, master_listen_fd=listener
    )
