"""Suggestions in the shape of OpenAI's chat completions, for clients that already speak it."""

import json
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, Field

from offrl.serving.schema import Answer, ChatRequest, Question, refusals
from offrl.suggest.request import MAX_SUGGESTIONS


class CompletionRequest(ChatRequest):
    """Other keys, such as `temperature`, are accepted and change nothing."""

    model_config = ConfigDict(extra="ignore")
    n: int | None = Field(1, ge=1, le=MAX_SUGGESTIONS, description="The most suggestions to give.")
    stream: bool | None = False
    user: str | None = Field(None, min_length=1, max_length=200, description="Names the conversation.")


class Completion(BaseModel):
    """A choice for each suggestion, best first. With nothing to suggest, there is one choice with no text."""

    id: str
    object: str
    created: int
    model: str
    choices: list[dict[str, Any]]


def _choices(answer: Answer) -> list[dict[str, Any]]:
    choices = [
        {
            "index": index,
            "message": {"role": "assistant", "content": suggestion.text},
            "finish_reason": "length" if suggestion.cut_off else "stop",
            "confidence": suggestion.confidence,
            "blanks": suggestion.blanks,
            "sources": suggestion.sources,
        }
        for index, suggestion in enumerate(answer.suggestions)
    ]
    return choices or [{"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": "content_filter"}]


def _events(completion: Completion) -> str:
    """Each suggestion comes whole, since the guard must read all of it before any is shown."""
    head = completion.model_dump(exclude={"choices"}) | {"object": "chat.completion.chunk"}
    events = []
    for choice in completion.choices:
        rest = {key: value for key, value in choice.items() if key != "message"}
        parts: list[dict[str, Any]] = [rest | {"delta": choice["message"], "finish_reason": None}, rest | {"delta": {}}]
        for part in parts:
            events.append(json.dumps(head | {"choices": [part]}))
    return "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])


def openai_routes(models: Sequence[str], suggest: Callable[[Question], Awaitable[Answer]]) -> APIRouter:
    router = APIRouter(prefix="/v1")
    started = int(time.time())
    streamed = {200: {"model": Completion, "content": {"text/event-stream": {}}}}

    @router.get("/models", responses=refusals(401, 403))
    async def list_models() -> dict[str, Any]:
        listed = [{"id": name, "object": "model", "created": started, "owned_by": "offrl"} for name in models]
        return {"object": "list", "data": listed}

    @router.post("/chat/completions", responses=streamed | refusals(400, 401, 403, 408, 413, 422, 429))
    async def complete(asked: CompletionRequest) -> Response:
        question = Question(
            messages=asked.messages,
            model=asked.model,
            k=asked.n or 1,
            typed="",
            fields=asked.fields,
            articles=None,
            macros=None,
            conversation=asked.user,
        )
        answer = await suggest(question)
        completion = Completion(
            id=f"chatcmpl-{uuid.uuid4().hex}",
            object="chat.completion",
            created=int(time.time()),
            model=answer.model or asked.model or models[0],
            choices=_choices(answer),
        )
        if asked.stream:
            return Response(_events(completion), media_type="text/event-stream")
        return Response(completion.model_dump_json(), media_type="application/json")

    return router
