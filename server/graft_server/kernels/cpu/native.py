"""The types of the classes that `server/csrc/module.cpp` exports, which each variant defines anew."""

from collections.abc import Sequence
from typing import Protocol, Self

from graft_server.kernels.interface import Packed, PreparedBatch


class Engine(Protocol):
    """Threads and scratch memory."""


class Linear(Packed, Protocol): ...


class Adapter(Packed, Protocol): ...


class Batch(PreparedBatch, Protocol): ...


class Cache(Packed, Protocol):
    def view(self, group: int, shape: tuple[int, int] | None) -> Self: ...

    def set_scales(self, of_keys: Sequence[float], of_values: Sequence[float]) -> None: ...


class Program(Protocol):
    def run(self, engine: Engine, batch: Batch) -> None: ...
