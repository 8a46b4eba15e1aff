"""Starting the server."""

import logging
import os
import resource
import socket
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offrl.errors import UserError
from offrl.serving.gate import is_loopback
from offrl.storage.feedback_log import FeedbackLog
from offrl.storage.folder import Folder
from offrl.suggestion.suggester import Suggester

log = logging.getLogger(__name__)
TOKEN = "OFFRL_TOKEN"
_SHORTEST_TOKEN = 16
_SHUTDOWN_SECONDS = 10
_MOST_FILES = 1 << 16
_KERNELS = 128
"""Enough for the sizes of pass that a lone request makes."""


@dataclass(frozen=True)
class Service:
    """How a server is set up."""

    host: str
    port: int
    log: Path | None
    pilot: float
    capacity: int


def _names(models: Sequence[str]) -> list[str]:
    names = [Folder.at(model).uri.rsplit("/", 1)[1] for model in models]
    return [f"{name}-{index + 1}" if names.count(name) > 1 else name for index, name in enumerate(names)]


def _allow_many_connections() -> None:
    """An idle one costs only a file descriptor. The batcher's capacity is what bounds the work."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


def serve(models: Sequence[str], service: Service, options: dict[str, Any]) -> None:
    token = os.environ.get(TOKEN, "").strip()
    if not token and not is_loopback(service.host):
        raise UserError(f"To listen on {service.host}, set {TOKEN} to a secret that clients send as a bearer token.")
    if token and len(token) < _SHORTEST_TOKEN:
        raise UserError(f"{TOKEN} must have at least {_SHORTEST_TOKEN} characters.")
    if service.pilot and not service.log:
        raise UserError("--pilot needs --log, from which the two groups are compared.")
    import torch
    import uvicorn

    from offrl.models.hardware import tune_process
    from offrl.serving.app import create_app
    from offrl.serving.batcher import Batcher
    from offrl.suggestion.suggester import SuggestRequest

    _allow_many_connections()
    tune_process(torch.get_num_threads(), _KERNELS)
    loaded = {name: Suggester(model, **options) for name, model in zip(_names(models), models, strict=True)}
    with ExitStack() as stack:
        feedback = FeedbackLog(service.log) if service.log else None
        batcher = stack.enter_context(closing(Batcher(loaded, service.capacity)))
        for name in loaded:  # builds the tables that the first request would wait for
            batcher.submit(name, SuggestRequest((), typed="a")).result()
        family = socket.AF_INET6 if ":" in service.host else socket.AF_INET
        listener = stack.enter_context(socket.create_server((service.host, service.port), family=family, backlog=1024))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = create_app(batcher, feedback, service.pilot, token or None)
        log.info("Serving %s at http://%s:%d", ", ".join(loaded), service.host, listener.getsockname()[1])
        settings = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
        uvicorn.Server(settings).run([listener])
