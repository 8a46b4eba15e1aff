"""Suggestions in the shape of OpenAI's chat completions, for clients that already speak it."""

import asyncio
import json
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, HTTPException, Response
from pydantic import BaseModel, ConfigDict, Field

from offrl.data.dialogue import BLANK
from offrl.serving.schema import Answer, ChatRequest, Question, Suggestion, refusals
from offrl.suggest.request import MAX_SUGGESTIONS, chat_of
from offrl.suggest.suggester import Suggester

if TYPE_CHECKING:
    from offrl.models.tokens.prompt_format import Renderer

_Stop = Annotated[str, Field(min_length=1, max_length=200)]


class CompletionRequest(ChatRequest):
    """Other keys, such as `temperature`, are accepted and change nothing."""

    model_config = ConfigDict(extra="ignore")
    n: int | None = Field(1, ge=1, le=MAX_SUGGESTIONS, description="The most suggestions to give.")
    stream: bool | None = False
    user: str | None = Field(None, min_length=1, max_length=200, description="Names the conversation.")
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = Field(None, description="Ends a suggestion.")
    max_completion_tokens: int | None = Field(None, ge=1, description="The most tokens in a suggestion.")
    max_tokens: int | None = Field(None, ge=1, description="The older name of `max_completion_tokens`.")
    stream_options: dict[str, Any] | None = Field(None, description="With `include_usage`, the last event has `usage`.")


class Usage(BaseModel):
    """The tokens of the chat within the model's window, without fields or articles, and of all the choices."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Completion(BaseModel):
    """A choice for each suggestion, best first. With nothing to suggest, there is one choice with no text."""

    id: str
    object: str
    created: int
    model: str
    choices: list[dict[str, Any]]
    usage: Usage


def _shortened(suggestion: Suggestion, asked: CompletionRequest, renderer: "Renderer") -> Suggestion:
    """Cut at the request's token limit, and then at its first stop."""
    text = suggestion.text
    cut_off = suggestion.cut_off
    tokens = renderer.encode(text)
    limit = asked.max_completion_tokens or asked.max_tokens
    if limit and len(tokens) > limit:
        text = renderer.decode(tokens[:limit]).rstrip("\ufffd")
        cut_off = True
    stops = [asked.stop] if isinstance(asked.stop, str) else asked.stop or []
    if places := [text.index(stop) for stop in stops if stop in text]:
        text = text[: min(places)]
        cut_off = False
    if text == suggestion.text:
        return suggestion
    return Suggestion(text=text, confidence=None, blanks=text.count(BLANK), cut_off=cut_off, sources=suggestion.sources)


def _usage(asked: CompletionRequest, suggestions: Sequence[Suggestion], renderer: "Renderer") -> Usage:
    read = len(renderer.prompt(renderer.contexts(chat_of(asked.messages))[-1]))
    written = sum(len(renderer.encode(suggestion.text)) for suggestion in suggestions)
    return Usage(prompt_tokens=read, completion_tokens=written, total_tokens=read + written)


def _choices(suggestions: Sequence[Suggestion]) -> list[dict[str, Any]]:
    choices = [
        {
            "index": index,
            "message": {"role": "assistant", "content": suggestion.text},
            "finish_reason": "length" if suggestion.cut_off else "stop",
            "confidence": suggestion.confidence,
            "blanks": suggestion.blanks,
            "sources": suggestion.sources,
        }
        for index, suggestion in enumerate(suggestions)
    ]
    return choices or [{"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": "stop"}]


def _events(completion: Completion, with_usage: bool) -> str:
    """Streams each suggestion whole, since the guard must read all of it before any is shown."""
    head = completion.model_dump(exclude={"choices", "usage"}) | {"object": "chat.completion.chunk"}
    events = []
    for choice in completion.choices:
        rest = {key: value for key, value in choice.items() if key != "message"}
        parts: list[dict[str, Any]] = [rest | {"delta": choice["message"], "finish_reason": None}, rest | {"delta": {}}]
        for part in parts:
            events.append(json.dumps(head | {"choices": [part]}))
    if with_usage:
        events.append(json.dumps(head | {"choices": [], "usage": completion.usage.model_dump()}))
    return "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])


def openai_routes(models: Mapping[str, Suggester], suggest: Callable[[Question], Awaitable[Answer]]) -> APIRouter:
    router = APIRouter(prefix="/v1")
    started = int(time.time())
    streamed = {200: {"model": Completion, "content": {"text/event-stream": {}}}}

    def described(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "offrl"}

    @router.get("/models/{name}", responses=refusals(401, 403, 404, 422))
    async def one_model(name: str) -> dict[str, Any]:
        if name not in models:
            raise HTTPException(404, f"The models are {', '.join(models)}.")
        return described(name)

    @router.get("/models", responses=refusals(401, 403))
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(described, models))}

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
            agent=asked.agent,
            ticket=None,
            follows=None,
        )
        answer = await suggest(question)
        model = answer.model or asked.model or next(iter(models))
        renderer = models[model].renderer
        suggestions = [_shortened(suggestion, asked, renderer) for suggestion in answer.suggestions]
        completion = Completion(
            id=f"chatcmpl-{uuid.uuid4().hex}",
            object="chat.completion",
            created=int(time.time()),
            model=model,
            choices=_choices(suggestions),
            usage=await asyncio.to_thread(_usage, asked, suggestions, renderer),
        )
        if asked.stream:
            with_usage = bool(asked.stream_options and asked.stream_options.get("include_usage"))
            return Response(_events(completion, with_usage), media_type="text/event-stream")
        return Response(completion.model_dump_json(), media_type="application/json")

    return router
