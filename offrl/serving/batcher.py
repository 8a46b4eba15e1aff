"""One thread runs every model. Requests join between passes, so a short one never waits for a long one to end."""

import queue
import threading
from concurrent.futures import Future
from typing import Any

from offrl.models.hardware import release_memory
from offrl.suggestion.pool import AT_ONCE
from offrl.suggestion.suggester import Ask, Suggester

Suggestions = list[dict[str, Any]]
_PASSES_A_RELEASE = 100


class Overloaded(Exception):
    pass


class Batcher:
    def __init__(self, models: dict[str, Suggester], capacity: int) -> None:
        """`capacity` bounds the requests that are running or waiting."""
        self.models, self._room = models, threading.BoundedSemaphore(capacity)
        self._waiting: queue.SimpleQueue[tuple[Suggester, Ask, Future[Suggestions]] | None] = queue.SimpleQueue()
        self.passes = self.batched = 0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, model: str, ask: Ask) -> Future[Suggestions]:
        if not self._room.acquire(blocking=False):
            raise Overloaded
        result: Future[Suggestions] = Future()
        result.add_done_callback(lambda _: self._room.release())
        self._waiting.put((self.models[model], ask, result))
        return result

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join()

    def _run(self) -> None:
        engines = [model._pools.engine for model in self.models.values()]
        while True:
            while (running := sum(map(len, engines))) < AT_ONCE and not (running and self._waiting.empty()):
                if (request := self._waiting.get()) is None:
                    return
                model, ask, result = request
                if result.set_running_or_notify_cancel():
                    model._pools.engine.start(model._search(ask), result)
            for engine in filter(len, engines):
                self.passes, self.batched = self.passes + 1, self.batched + len(engine)
                engine.step()
                if self.passes % _PASSES_A_RELEASE == 0:
                    release_memory()
