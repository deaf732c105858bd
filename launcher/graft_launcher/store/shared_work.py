import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

Result = TypeVar("Result")


class SharedWork(Generic[Result]):
    """Runs one kind of blocking work on threads of its own, once for all who wait for the same key.

    Waiters hold no thread, so any number of them leave room for other keys.
    """

    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads)
        self._running: dict[Hashable, asyncio.Future[Result]] = {}

    async def run(self, key: Hashable, work: Callable[[], Result]) -> Result:
        if key not in self._running:
            self._running[key] = asyncio.get_running_loop().run_in_executor(self._executor, work)
            self._running[key].add_done_callback(lambda _: self._forget(key))
        # A caller who leaves must not cancel the work for the others.
        return await asyncio.shield(self._running[key])

    def _forget(self, key: Hashable) -> None:
        # Reading the exception keeps asyncio from logging it when every waiter has left.
        self._running.pop(key).exception()
