"""The routes. docs/reference/routes.md describes them."""

from collections.abc import Sequence
from typing import Any, TypeVar

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from offrl.core.errors import UserError
from offrl.serving.admission import Admission, refusal
from offrl.serving.batcher import Overloaded
from offrl.serving.openai_routes import openai_routes
from offrl.serving.pages import PAGES, SCRIPT, page, web_file
from offrl.serving.schema import Answer, Completed, Draft, Outcome, PassRequest, Question, refusals
from offrl.serving.service import NotStored, SuggestionService

_Body = TypeVar("_Body", Question, Draft, Outcome)


def _refused(request: Request, error: Exception) -> JSONResponse:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        return refusal(path, error.status_code, error.detail, error.headers)
    if isinstance(error, Overloaded):
        return refusal(path, 429, "The server is full.", {"Retry-After": "1"})
    if isinstance(error, NotStored):
        return refusal(path, 503, f"The feedback was not stored: {error}")
    return refusal(path, 422, _malformed(error) if isinstance(error, RequestValidationError) else str(error))


def _malformed(error: RequestValidationError) -> str:
    """FastAPI's own answer would repeat the chat."""
    if isinstance(error.body, bytes):
        return "body: send JSON, with the header `Content-Type: application/json`."
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc'][1:]))[:80] or 'body'}: {fault['msg']}."


def _by_holder(body: _Body, request: Request) -> _Body:
    """An agent's pass speaks for that agent alone."""
    return body.model_copy(update={"agent": request.scope["agent"]}) if request.scope["agent"] else body


def create_app(service: SuggestionService, origins: Sequence[str] = ()) -> FastAPI:
    """Pages at `origins` may call the routes, and frame the server's own."""
    # The documentation pages would load scripts from the internet.
    app = FastAPI(title="offrl", version="1", docs_url=None, redoc_url=None)
    batcher = service.batcher
    token = service.token
    app.add_middleware(Admission, token=token, count=service.metrics.count)
    app.add_middleware(  # outermost, so that a page can read why it was refused
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["Authorization", "X-Session-Id"],
        allow_private_network=True,
    )
    for kind in (HTTPException, Overloaded, NotStored, RequestValidationError, UserError):
        app.add_exception_handler(kind, _refused)

    # The admission checks the token. This only puts it in the schema.
    secured = [Depends(HTTPBearer(auto_error=False))] if token else []
    refused = (400, 401, 403, 408, 413, 422)

    @app.post("/suggest", response_model_exclude_unset=True, responses=refusals(*refused, 429), dependencies=secured)
    async def suggest(asking: Question, request: Request) -> Answer:
        return await service.suggest(_by_holder(asking, request))

    @app.post("/complete", response_model_exclude_unset=True, responses=refusals(*refused, 429), dependencies=secured)
    async def complete(draft: Draft, request: Request) -> Completed:
        return await service.complete(_by_holder(draft, request))

    @app.post("/feedback", responses=refusals(*refused, 503), dependencies=secured)
    def feedback(outcome: Outcome, request: Request) -> dict[str, bool]:
        return {"stored": service.feedback(_by_holder(outcome, request))}

    @app.post("/passes", responses=refusals(*refused), dependencies=secured)
    async def new_pass(asked: PassRequest) -> dict[str, str]:
        return {"pass": service.signer.new_pass(asked.agent, asked.hours)}

    @app.get("/health", responses={503: {"description": "The model has stopped."}} | refusals(403))
    async def health(response: Response) -> dict[str, Any]:
        response.status_code = 200 if batcher.alive else 503
        found = {
            "status": "ok" if batcher.alive else "failed",
            "models": list(batcher.models),
            "stores": bool(service.log),
        }
        trial = service.trial
        if not (trial.split or trial.temperature):
            return found
        fingerprints = [model.fingerprint for model in batcher.models.values()]
        return found | {"fingerprints": fingerprints, "split": trial.split, "explore": trial.temperature}

    # FastAPI would give the refusals the media type of a plain-text response class.
    in_text: dict[int | str, dict[str, Any]] = {200: {"content": {"text/plain": {}}}}

    @app.get("/metrics", response_class=Response, responses=in_text | refusals(401, 403), dependencies=secured)
    async def prometheus() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get(SCRIPT, include_in_schema=False)
    async def script() -> Response:
        return Response(web_file("offrl.js"), headers={"Cache-Control": "no-cache"}, media_type="text/javascript")

    async def own_page(request: Request) -> HTMLResponse:
        html, headers = page(request.scope["route"].path, origins)
        return HTMLResponse(html, headers=headers)

    for path in PAGES:
        app.get(path, include_in_schema=False)(own_page)

    app.include_router(openai_routes(batcher.models, service.suggest), dependencies=secured)
    return app
