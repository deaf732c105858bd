"""Ways to wait that asyncio lacks."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from graft_common.errors import LaunchError

Result = TypeVar("Result")


async def first_of(*work: Coroutine[Any, Any, Result]) -> Result:
    """The result or the error of whichever ends first, or of the earliest listed. The rest are cancelled."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def unless(ending: Coroutine[Any, Any, str], work: Coroutine[Any, Any, Result]) -> Result:
    """The work's result, or a LaunchError with the cause of the ending if that comes first."""

    async def failure() -> Result:
        raise LaunchError(await ending)

    return await first_of(work, failure())


async def in_background(work: Callable[[], Result]) -> Result:
    """Unlike `asyncio.to_thread`, this lets the launcher exit in the middle of a download."""
    future: concurrent.futures.Future[Result] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
