"""Lets steps follow each other while other threads wait for gRPC and for the device."""

import threading
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")


def prefetched(items: Callable[[], Iterable[Item]]) -> Iterator[Item]:
    """Yields the items, which a thread of their own makes without waiting to be asked."""
    made: SimpleQueue[tuple[Item] | Exception | None] = SimpleQueue()

    def make() -> None:
        try:
            for item in items():
                made.put((item,))
            made.put(None)
        except Exception as error:
            made.put(error)

    threading.Thread(target=make, daemon=True).start()
    while (entry := made.get()) is not None:
        if isinstance(entry, Exception):
            raise entry
        yield entry[0]
