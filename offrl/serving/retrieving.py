"""Calls a user's own retriever beside the decoding thread, so that a slow one delays only its own request."""

import threading
from contextlib import suppress
from dataclasses import replace

import anyio

from offrl.suggest.request import SuggestRequest
from offrl.suggest.suggester import Suggester

SECONDS = 3.0
LATE = "The retriever did not answer in time, so the model read no articles."
_AT_ONCE = 16
"""Calls that have not returned, including those that no request waits for any more."""


class Retrieving:
    """Gives requests their articles, within a time limit."""

    def __init__(self) -> None:
        self._room = threading.BoundedSemaphore(_AT_ONCE)

    def _grounded(self, model: Suggester, request: SuggestRequest) -> SuggestRequest:
        if not self._room.acquire(timeout=SECONDS):
            raise TimeoutError
        try:
            return model.grounded(request)
        finally:
            self._room.release()

    async def __call__(self, model: Suggester, request: SuggestRequest) -> tuple[SuggestRequest, list[str]]:
        """The request to decode, and any warning for its answer."""
        if not model.has_own_retriever or request.articles is not None:
            return request, []
        with suppress(TimeoutError), anyio.fail_after(SECONDS):
            return await anyio.to_thread.run_sync(self._grounded, model, request, abandon_on_cancel=True), []
        return replace(request, articles=()), [LATE]
