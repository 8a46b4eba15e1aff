"""Running many slow calls at once, from code that is not itself async."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a client's connections belong to a loop. A notebook's own is busy with the caller."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def awaited(work: Coroutine[Any, Any, R]) -> R:
    future = asyncio.run_coroutine_threadsafe(work, _loop())
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


async def bounded(call: Callable[[T], Awaitable[R]], items: Sequence[T], concurrency: int) -> list[R]:
    """Each item's result, in order. The first fault cancels the rest."""
    results: dict[int, R] = {}
    waiting = iter(enumerate(items))

    async def work() -> None:
        for index, item in waiting:
            results[index] = await call(item)

    workers = [asyncio.create_task(work()) for _ in range(concurrency)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[index] for index in range(len(items))]
