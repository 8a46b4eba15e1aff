"""One thread runs every model. Requests join between passes, so a short one never waits for a long one to end."""

import queue
import threading
from concurrent.futures import Future

from offrl.models.hardware import release_memory
from offrl.suggest.pipeline import AT_ONCE
from offrl.suggest.request import SuggestRequest
from offrl.suggest.suggester import Suggester, Suggestions

_PASSES_A_RELEASE = 100
IDLE_SECONDS = 1.0
"""With no request for this long, the memory that the last passes freed goes back to the system."""
_Waiting = tuple[Suggester, SuggestRequest, Future[Suggestions]]


class Overloaded(Exception):
    """The server has as many requests as it takes."""


class Batcher:
    """Decodes all waiting requests together, a step at a time."""

    def __init__(self, models: dict[str, Suggester], capacity: int) -> None:
        """`capacity` bounds the requests that are running or waiting. An entry of `models` may be replaced."""
        self.models = models
        self._busy: list[Suggester] = []
        self._room = threading.BoundedSemaphore(capacity)
        self._waiting: queue.SimpleQueue[_Waiting | None] = queue.SimpleQueue()
        self.passes = self.batched = 0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, model: Suggester, request: SuggestRequest) -> Future[Suggestions]:
        if not self._room.acquire(blocking=False):
            raise Overloaded
        result: Future[Suggestions] = Future()
        result.add_done_callback(lambda _: self._room.release())
        self._waiting.put((model, request, result))
        return result

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join()

    def _next_waiting(self) -> _Waiting | None:
        try:
            return self._waiting.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            release_memory()
            return self._waiting.get()

    def _admit(self) -> bool:
        """Starts waiting requests while there is room, and blocks only if none is running. False once closed."""
        while True:
            self._busy = [model for model in self._busy if model.running]
            running = sum(model.running for model in self._busy)
            if running >= AT_ONCE or (running and self._waiting.empty()):
                return True
            waiting = self._next_waiting()
            if waiting is None:
                return False
            self._start(*waiting)

    def _start(self, model: Suggester, request: SuggestRequest, result: Future[Suggestions]) -> None:
        if result.set_running_or_notify_cancel():
            model.start(request, result)
            if model not in self._busy:
                self._busy.append(model)

    def _run(self) -> None:
        while self._admit():
            for model in self._busy:
                self.passes += 1
                self.batched += model.running
                model.step()
                if self.passes % _PASSES_A_RELEASE == 0:
                    release_memory()
