"""The one client of an OpenAI-compatible server, for judges and for writers."""

import os
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from offrl.core.errors import UserError
from offrl.core.redaction import redacted

_ABOUT_ONE_REQUEST = (400, 413, 422)

CALLS = Counter[str]()
"""The answers that this process has had, by the client's title."""


class Declined(Exception):
    """The server would not answer one request, and may answer others. The message quotes no chat."""


def _withheld_headers(url: str) -> list[str]:
    """Those that OpenAI's client would fill from the environment, unless `url` is the server they are meant for."""
    meant_for = os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
    if urlsplit(url)[:2] == urlsplit(meant_for)[:2]:
        return []
    custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")]
    return ["OpenAI-Organization", "OpenAI-Project", *(name for name in custom if name.lower() != "authorization")]


def _reason(error: Exception) -> str:
    """Without the server's message, which may quote the chat."""
    if not hasattr(error, "status_code"):
        return type(error).__name__
    code = str(getattr(error, "code", None) or "")
    return f"status {error.status_code}" + (f" ({code})" if code.isidentifier() else "")


@dataclass
class ChatClient:
    """Asks for chat completions. OpenAI's library retries timeouts, 429 and 5xx, with backoff."""

    title: str
    """What messages call the server."""
    url: str
    model: str
    retries: int
    key: str
    """The variable that holds its key. It is our own, so that one meant for OpenAI never goes to another URL."""
    timeout: float = 120
    _refused: set[str] = field(default_factory=set)
    """The options that it does not take, as with a reasoning model's `temperature`."""
    _connection: Any = None

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        from openai import AsyncOpenAI, Omit

        secret = os.environ.get(self.key) or "none"
        headers: dict[str, Any] = {name: Omit() for name in _withheld_headers(self.url) if name}
        headers["Authorization"] = f"Bearer {secret}"
        options: dict[str, Any] = {"max_retries": self.retries, "timeout": self.timeout}
        async with AsyncOpenAI(base_url=self.url, api_key=secret, default_headers=headers, **options) as connection:
            self._connection = connection
            yield

    async def complete(self, messages: list[dict[str, str]], options: dict[str, Any]) -> dict[str, Any]:
        """The server's answer, whose every choice has a `message`. Raises `Declined` for a fault in this request."""
        from openai import OpenAIError

        try:
            answer = await self._post(messages, options)
            answer["choices"] = [{**choice, "message": dict(choice["message"])} for choice in answer["choices"]]
        except (OpenAIError, KeyError, TypeError, ValueError) as error:
            if getattr(error, "status_code", None) in _ABOUT_ONE_REQUEST:
                raise Declined(_reason(error)) from None
            raise UserError(
                f"The {self.title} at {redacted(self.url)} failed with {_reason(error)}. Check its `url` and `model`, "
                f"and its key in {self.key}. Finished work is kept."
            ) from None
        CALLS[self.title] += 1
        return dict(answer)

    async def _post(self, messages: list[dict[str, str]], options: dict[str, Any]) -> Any:
        """An option that the server names in a refusal is left out from then on."""
        from openai import BadRequestError, UnprocessableEntityError

        while True:
            sent = dict(options)
            if "max_tokens" in self._refused:
                sent["max_completion_tokens"] = sent["max_tokens"]
            sent = {name: value for name, value in sent.items() if name not in self._refused}
            try:
                # Plain JSON, since the library's typed models cost more processor time than the rest of a call.
                body = {"model": self.model, "messages": messages, **sent}
                return await self._connection.post("/chat/completions", body=body, cast_to=object)
            except (BadRequestError, UnprocessableEntityError) as error:
                if not _is_about_length(error.message):
                    named = {error.param} & sent.keys() or {n for n in sent if _names(error.message, n, messages)}
                    self._refused.update(map(str, named))
                if self._refused.isdisjoint(sent):
                    raise


def _is_about_length(message: str) -> bool:
    """vLLM's refusal of a long chat names `max_tokens`, which it does take."""
    return "context length" in message or "context size" in message


def _names(message: str, option: str, messages: list[dict[str, str]]) -> bool:
    """Whether a refusal names the option, and is not merely quoting the chat."""
    if len(option) == 1:
        return any(f"{quote}{option}{quote}" in message for quote in "'`\"")
    return option in message and not any(option in each["content"] for each in messages)
