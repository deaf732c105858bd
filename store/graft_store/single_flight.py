"""Blocking work that many callers wait for."""

import asyncio
import contextlib
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

Result = TypeVar("Result")


class SingleFlight(Generic[Result]):
    """Runs one kind of blocking work on threads of its own, once for all who wait for the same key.

    Waiters hold no thread, so any number of them leave room for other keys. Work that may hang together is
    put in one lane, which can take only some of the threads.
    """

    def __init__(self, threads: int, threads_per_lane: int | None = None) -> None:
        self._executor = ThreadPoolExecutor(threads)
        self._threads_per_lane = threads_per_lane or threads
        self._lanes: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()
        self._running: dict[Hashable, asyncio.Future[Result]] = {}

    async def run(self, key: Hashable, work: Callable[[], Result], lane: Hashable = None) -> Result:
        if key not in self._running:
            permits = self._lanes.setdefault(lane, asyncio.Semaphore(self._threads_per_lane))
            # Work is queued only as its waiters, so none is left behind when they give up.
            await permits.acquire()
            if key in self._running:
                permits.release()
            else:
                self._running[key] = asyncio.get_running_loop().run_in_executor(self._executor, work)
                self._running[key].add_done_callback(lambda _: self._finish(key, permits))
        # A caller who leaves must not cancel the work for the others.
        return await asyncio.shield(self._running[key])

    async def run_anew(self, key: Hashable, work: Callable[[], Result], lane: Hashable = None) -> Result:
        """Never answers with work that began before this call."""
        if key in self._running:
            with contextlib.suppress(Exception):
                await asyncio.shield(self._running[key])
        return await self.run(key, work, lane)

    def _finish(self, key: Hashable, permits: asyncio.Semaphore) -> None:
        permits.release()
        # Reading the exception keeps asyncio from logging it when every waiter has left.
        self._running.pop(key).exception()
