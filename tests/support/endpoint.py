"""A server that speaks OpenAI's chat protocol on loopback, and answers as a test tells it to."""

import asyncio
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse


def choice(text, finish="stop", **message):
    return {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": text, **message}}


@contextmanager
def listening(app):
    """The app's address."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def endpoint(answer, seconds=0.002):
    """`answer` takes a request's body, and gives its choices, or a status and an error."""
    state = SimpleNamespace(asked=[], keys=set(), running=0, most=0, answer=answer)
    app = FastAPI()

    @app.post("/v1/chat/completions")
    async def complete(request: Request):
        body = await request.json()
        state.keys.add(request.headers["authorization"])
        state.running += 1
        state.most = max(state.most, state.running)
        await asyncio.sleep(seconds)
        state.running -= 1
        found = state.answer(body)
        if isinstance(found, tuple):
            return JSONResponse({"error": found[1]}, found[0])
        state.asked.append(body)
        return JSONResponse({"choices": found, "usage": {"total_tokens": 50}})

    with listening(app) as address:
        state.url = f"{address}/v1"
        yield state
