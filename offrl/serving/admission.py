"""What is checked before a request's body is read: its token or pass, its host and its size."""

import asyncio
import hmac
import ipaddress
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from offrl.serving.pages import PAGES, SCRIPT
from offrl.serving.signing import Pass, Signer

MOST_BYTES = 256 << 10
BODY_SECONDS = 20
_OPEN = (*PAGES, SCRIPT, "/health")
_FOR_AGENTS = ("/suggest", "/complete", "/feedback")
_TOO_LARGE = f"The request is larger than the limit of {MOST_BYTES >> 10} KB."


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def refusal(path: str, status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    detail = detail.encode(errors="replace").decode()
    for_openai = {"error": {"message": detail}} if path.startswith("/v1/") else {}  # its clients show only this
    return JSONResponse({"detail": detail, **for_openai}, status, headers)


@dataclass
class Admission:
    """Checks each request's token, host and size before the app sees it."""

    app: ASGIApp
    token: str | None
    count: Callable[[str, int], None]

    def _pass(self, path: str, headers: Headers) -> Pass | None:
        given = headers.get("authorization", "").removeprefix("Bearer ")
        return Signer(self.token).valid_pass(given) if self.token and path in _FOR_AGENTS else None

    def _fault(self, path: str, headers: Headers, has_pass: bool) -> tuple[int, str] | None:
        # Otherwise any web page could reach this server, through a name of its own that points at loopback.
        if not self.token and not is_loopback(re.sub(r":\d+$", "", headers.get("host", "localhost"))):
            return 403, "Without a token, this server answers only to localhost."
        given = headers.get("authorization", "").encode("latin-1")
        is_free = has_pass or path in _OPEN
        if self.token and not is_free and not hmac.compare_digest(given, f"Bearer {self.token}".encode()):
            other = ", or a pass that has not expired," if path in _FOR_AGENTS else ""
            return 401, f"Send the server's token{other} as `Authorization: Bearer TOKEN`."
        return (413, _TOO_LARGE) if int(headers.get("content-length", 0)) > MOST_BYTES else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        received = 0
        deadline = asyncio.get_running_loop().time() + BODY_SECONDS

        async def bounded() -> Any:
            nonlocal received
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError as error:
                raise HTTPException(408, f"The body took more than {BODY_SECONDS} seconds to arrive.") from error
            received = received + len(message.get("body", b""))
            if received > MOST_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        async def counted(message: Any) -> None:
            if message["type"] == "http.response.start":
                self.count(scope["path"], message["status"])
            await send(message)

        given = self._pass(scope["path"], Headers(scope=scope))
        fault = self._fault(scope["path"], Headers(scope=scope), bool(given))
        if not fault:
            return await self.app({**scope, "agent": given and given.agent}, bounded, counted)
        status, detail = fault
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
        return await refusal(scope["path"], status, detail, headers)(scope, bounded, counted)
