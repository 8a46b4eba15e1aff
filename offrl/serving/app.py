"""The routes. docs/serving.md describes them."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, Field

from offrl.config.data import Reading
from offrl.corpus.dialogue import ASSISTANT, Message
from offrl.corpus.formats.messages import parse_messages
from offrl.corpus.formats.names import Reader
from offrl.corpus.limits import checked_text
from offrl.errors import UserError
from offrl.serving.batcher import Batcher, Overloaded
from offrl.serving.gate import Gate
from offrl.serving.metrics import Metrics
from offrl.serving.pilot import WITHHELD, group_of
from offrl.storage.feedback_log import FeedbackLog
from offrl.suggestion.suggester import MAX_SUGGESTIONS, MAX_TYPED, SuggestRequest

_Name = Annotated[str, Field(min_length=1, max_length=200)]
_Amount = Annotated[float, Field(ge=0)]
_PAGE_POLICY = "default-src 'none'; connect-src 'self'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


class _ChatRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)
    messages: list[dict[str, Any]] = Field(description="The chat so far, each with `role` and `content`.")
    model: _Name | None = Field(None, description="One of the names in /health; the first by default.")


class Question(_ChatRequest):
    """A request for suggestions."""

    k: int = Field(3, ge=1, le=MAX_SUGGESTIONS)
    typed: str = Field("", max_length=MAX_TYPED, description="What the agent has typed so far.")
    conversation: _Name | None = None


class Suggestion(BaseModel):
    """One suggested reply."""

    text: str
    confidence: float | None = Field(description="The chance of a click.")
    blanks: int = Field(description="Facts left for the agent to fill in.")
    cut_off: bool


class Answer(BaseModel):
    """The suggestions for a chat, best first."""

    suggestions: list[Suggestion]
    withheld: bool | None = Field(default=None, description="In a pilot: whether this conversation gets none.")


class Outcome(_ChatRequest):
    """What an agent was shown, and what they did."""

    conversation: _Name
    shown: list[str] = Field([], max_length=MAX_SUGGESTIONS)
    used: int | None = Field(None, ge=0, description="The index in `shown` that the agent picked.")
    sent: str | None = Field(None, description="What the customer received.")
    seconds: _Amount | None = None
    keystrokes: _Amount | None = None
    satisfaction: float | None = None


def _refusal(status: int, message: str, **headers: str) -> JSONResponse:
    return JSONResponse({"detail": message.encode(errors="replace").decode()}, status, headers)


def _parsed(turn: _ChatRequest) -> Sequence[Message]:
    return [Message(m.role, m.content) for m in parse_messages(turn.messages, "messages", Reader(Reading()))]


def create_app(batcher: Batcher, log: FeedbackLog | None, pilot: float, token: str | None) -> FastAPI:
    # The documentation pages would load scripts from the internet.
    app = FastAPI(title="offrl", version="1", docs_url=None, redoc_url=None)
    metrics = Metrics(batcher)
    app.add_middleware(Gate, token=token, count=metrics.count)
    app.exception_handler(UserError)(lambda _, error: _refusal(422, str(error)))
    app.exception_handler(Overloaded)(lambda *_: _refusal(429, "The server is full.", **{"Retry-After": "1"}))

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        fault = error.errors()[0]  # FastAPI's own answer would repeat the chat
        if isinstance(error.body, bytes):
            return _refusal(422, "body: send JSON, with the header `Content-Type: application/json`.")
        return _refusal(422, f"{'.'.join(map(str, fault['loc'][1:]))[:80] or 'body'}: {fault['msg']}.")

    def model_of(turn: _ChatRequest) -> str:
        if turn.model is not None and turn.model not in batcher.models:
            raise UserError(f"model: choose from {', '.join(batcher.models)}.")
        return turn.model or next(iter(batcher.models))

    @app.post("/suggest", response_model_exclude_unset=True)
    async def suggest(asking: Question) -> Answer:
        began = time.monotonic()
        ask = SuggestRequest(_parsed(asking), asking.k, asking.typed, asking.conversation)
        if pilot and not ask.conversation:
            raise UserError("conversation: a pilot needs it, to keep each conversation in one group.")
        if pilot and group_of(ask.conversation or "", pilot) == WITHHELD:
            return Answer(suggestions=[], withheld=True)
        found = [Suggestion(**each) for each in await asyncio.wrap_future(batcher.submit(model_of(asking), ask))]
        metrics.latency.observe(time.monotonic() - began)
        return Answer(suggestions=found, withheld=False) if pilot else Answer(suggestions=found)

    @app.post("/feedback")
    def feedback(outcome: Outcome) -> dict[str, bool]:
        if outcome.used is not None and outcome.used >= len(outcome.shown):
            raise UserError("used: it must be an index into `shown`.")
        for text in (outcome.conversation, outcome.sent or "", *outcome.shown):
            checked_text(text, "The feedback")
        model = model_of(outcome)
        cleaning = batcher.models[model].cleaning
        messages = _parsed(outcome)
        if log:
            turn = {
                "conversation": outcome.conversation,
                "model": model,
                "group": group_of(outcome.conversation, pilot) if pilot else None,
                "context": [message.as_dict() for message in cleaning.messages(messages)],
                "sent_reply": outcome.sent and cleaning.text(outcome.sent, ASSISTANT),
            } | outcome.model_dump(include={"seconds", "keystrokes", "satisfaction"})
            try:
                log.append([cleaning.text(text, ASSISTANT) for text in outcome.shown], outcome.used, turn)
            except OSError as error:
                raise HTTPException(503, f"The feedback was not stored: {error.strerror}.") from error
            except UserError as error:  # the log was replaced by another kind of file
                raise HTTPException(503, f"The feedback was not stored: {error}") from error
        metrics.feedback.labels(
            "none shown" if not outcome.shown else "unused" if outcome.used is None else "used"
        ).inc()
        return {"stored": log is not None}

    @app.get("/health")
    async def health(response: Response) -> dict[str, Any]:
        response.status_code = 200 if batcher.alive else 503
        return {"status": "ok" if batcher.alive else "failed", "models": list(batcher.models), "stores": bool(log)}

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        text = Path(__file__).with_name("page.html").read_text("utf-8")
        return HTMLResponse(text, headers={"Content-Security-Policy": _PAGE_POLICY})

    return app
