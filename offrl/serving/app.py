"""The routes. docs/serving.md describes them."""

import asyncio
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from offrl.config.data import Reading
from offrl.config.loading import checked
from offrl.config.macros import MacroList
from offrl.corpus.dialogue import ASSISTANT, Message
from offrl.corpus.formats.messages import parse_messages
from offrl.corpus.formats.names import Reader
from offrl.corpus.limits import check_depth, checked_text
from offrl.errors import UserError
from offrl.serving.batcher import Batcher, Overloaded
from offrl.serving.gate import Gate
from offrl.serving.metrics import Metrics
from offrl.serving.openai_routes import openai_routes
from offrl.serving.pilot import WITHHELD, group_of
from offrl.serving.schema import Answer, ChatRequest, Outcome, Question, Suggestion, refusals
from offrl.storage.feedback_log import FeedbackLog
from offrl.suggestion.suggester import SuggestRequest

_PAGE_POLICY = "default-src 'none'; connect-src 'self'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def _refusal(status: int, message: str, **headers: str) -> JSONResponse:
    return JSONResponse({"detail": message.encode(errors="replace").decode()}, status, headers)


def _parsed(turn: ChatRequest) -> Sequence[Message]:
    check_depth(turn.messages, "messages")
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

    def model_of(turn: ChatRequest) -> str:
        if turn.model is not None and turn.model not in batcher.models:
            raise UserError(f"model: choose from {', '.join(batcher.models)}.")
        return turn.model or next(iter(batcher.models))

    # The gate checks the token. This only puts it in the schema.
    secured = [Depends(HTTPBearer(auto_error=False))] if token else []
    refused = (400, 401, 403, 408, 413, 422)

    @app.post("/suggest", response_model_exclude_unset=True, responses=refusals(*refused, 429), dependencies=secured)
    async def suggest(asking: Question) -> Answer:
        began = time.monotonic()
        macros = None
        if asking.macros is not None:
            check_depth(asking.macros, "macros")
            checked_text(json.dumps(asking.macros, ensure_ascii=False), "macros")
            macros = checked(MacroList, {"macros": asking.macros}, "").macros
        ask = SuggestRequest(_parsed(asking), asking.k, asking.typed, asking.conversation, asking.fields, macros)
        if pilot and not ask.conversation:
            raise UserError("conversation: a pilot needs it, to keep each conversation in one group.")
        if pilot and group_of(ask.conversation or "", pilot) == WITHHELD:
            return Answer(suggestions=[], withheld=True)
        found = [Suggestion(**each) for each in await asyncio.wrap_future(batcher.submit(model_of(asking), ask))]
        metrics.latency.observe(time.monotonic() - began)
        answer = Answer(suggestions=found, withheld=False) if pilot else Answer(suggestions=found)
        warnings = batcher.models[model_of(asking)].ignored(ask)
        return answer.model_copy(update={"warnings": warnings}) if warnings else answer

    @app.post("/feedback", responses=refusals(*refused, 503), dependencies=secured)
    def feedback(outcome: Outcome) -> dict[str, bool]:
        if outcome.used is not None and outcome.used >= len(outcome.shown):
            raise UserError("used: it must be an index into `shown`.")
        for text in (outcome.conversation, outcome.id or "", outcome.sent or "", *outcome.shown):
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
                log.append([cleaning.text(text, ASSISTANT) for text in outcome.shown], outcome.used, turn, outcome.id)
            except OSError as error:
                raise HTTPException(503, f"The feedback was not stored: {error.strerror}.") from error
            except UserError as error:  # the log was replaced by another kind of file
                raise HTTPException(503, f"The feedback was not stored: {error}") from error
        metrics.feedback.labels(
            "none shown" if not outcome.shown else "unused" if outcome.used is None else "used"
        ).inc()
        return {"stored": log is not None}

    @app.get("/health", responses={503: {"description": "The model has stopped."}} | refusals(403))
    async def health(response: Response) -> dict[str, Any]:
        response.status_code = 200 if batcher.alive else 503
        return {"status": "ok" if batcher.alive else "failed", "models": list(batcher.models), "stores": bool(log)}

    @app.get("/metrics", response_class=PlainTextResponse, responses=refusals(401, 403), dependencies=secured)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        page, script = (Path(__file__).with_name(name).read_text("utf-8") for name in ("page.html", "page.js"))
        text = page.replace("<script></script>", f"<script>\n{script}</script>")
        return HTMLResponse(text, headers={"Content-Security-Policy": _PAGE_POLICY})

    app.include_router(openai_routes(list(batcher.models), suggest), dependencies=secured)
    return app
