"""Starting the server."""

import logging
import os
import resource
import signal
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from offrl.core.config.loading import checked
from offrl.core.config.suggesting import SuggestOptions
from offrl.core.errors import UserError
from offrl.core.storage.feedback_store import open_feedback
from offrl.core.storage.folder import Folder
from offrl.models.metadata import ModelMetadata, require_whole
from offrl.serving.admission import is_loopback
from offrl.serving.pages import origin_of
from offrl.serving.trial import Trial
from offrl.suggest.exploring import POOL
from offrl.suggest.request import SuggestRequest
from offrl.suggest.suggester import Suggester

if TYPE_CHECKING:
    from fastapi import FastAPI

    from offrl.serving.service import SuggestionService

log = logging.getLogger(__name__)
TOKEN = "OFFRL_TOKEN"
_SHORTEST_TOKEN = 16
_SHUTDOWN_SECONDS = 10
_MOST_FILES = 1 << 16
_KERNELS = 128
"""Enough for the sizes of pass that a lone request makes."""


def server_token() -> str | None:
    token = os.environ.get(TOKEN, "").strip()
    if token and len(token) < _SHORTEST_TOKEN:
        raise UserError(f"{TOKEN} must have at least {_SHORTEST_TOKEN} characters.")
    return token or None


@dataclass(frozen=True)
class ServerConfig:
    """All that a server, or each of its replicas, is told."""

    models: Sequence[str]
    log: str | None = None
    trial: Trial = field(default_factory=Trial)
    capacity: int = 64
    options: dict[str, Any] = field(default_factory=dict)
    """For each `Suggester`."""
    origins: Sequence[str] = ()

    def check(self, host: str) -> None:
        """What can be refused before any model loads."""
        token = server_token()
        trial = self.trial
        if not token and not is_loopback(host):
            raise UserError(f"To listen on {host}, set {TOKEN} to a secret that clients send as a bearer token.")
        for origin in self.origins:
            origin_of(origin)
        for flag, given in (("--pilot", trial.pilot), ("--split", trial.split), ("--explore", trial.temperature)):
            if given and not self.log:
                raise UserError(f"{flag} needs --log, which is what it is for.")
        if trial.split and (len(self.models) < 2 or trial.pilot):
            raise UserError("--split needs a second model from --compare, and cannot run beside --pilot.")
        checked(SuggestOptions, self.options, "")
        for model in map(Folder.at, self.models):
            ModelMetadata.of_writer(model)
            require_whole(model)

    def load(self) -> dict[str, Suggester]:
        loaded = {
            name: Suggester(model, **self.options) for name, model in zip(_names(self.models), self.models, strict=True)
        }
        for model in loaded.values():  # builds the tables that the first request would wait for
            model.suggest_all([SuggestRequest((), typed="a")])
        return loaded

    def open(self, stack: ExitStack) -> tuple["FastAPI", "SuggestionService"]:
        import torch

        from offrl.models.hardware import tune_process
        from offrl.serving.app import create_app
        from offrl.serving.batcher import Batcher
        from offrl.serving.service import SuggestionService

        tune_process(torch.get_num_threads(), _KERNELS)
        feedback = open_feedback(self.log) if self.log else None
        batcher = stack.enter_context(closing(Batcher(self.load(), self.capacity)))
        service = SuggestionService(batcher, feedback, self.trial, server_token())
        return create_app(service, list(map(origin_of, self.origins))), service


def _names(models: Sequence[str]) -> list[str]:
    names = [Folder.at(model).uri.rsplit("/", 1)[1] for model in models]
    return [f"{name}-{index + 1}" if names.count(name) > 1 else name for index, name in enumerate(names)]


def _allow_many_connections() -> None:
    """An idle one costs only a file descriptor. The batcher's capacity is what bounds the work."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


def _reload_on_hangup(config: ServerConfig, host: str, service: "SuggestionService") -> None:
    """The old models answer until the new ones have loaded, and then finish what they have begun."""
    wanted = threading.Event()

    def reload() -> None:
        while wanted.wait():
            wanted.clear()
            try:
                config.check(host)
                service.batcher.models.update(config.load())
                log.info("The models and their lists have been loaded again")
            except Exception as error:  # whatever is wrong with the new files, agents keep their suggestions
                log.warning("The old models stay: %s", error)

    threading.Thread(target=reload, daemon=True).start()
    signal.signal(signal.SIGHUP, lambda *_: wanted.set())


def serve(config: ServerConfig, host: str, port: int) -> None:
    config.check(host)
    import uvicorn

    _allow_many_connections()
    with ExitStack() as stack:
        app, service = config.open(stack)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = stack.enter_context(socket.create_server((host, port), family=family, backlog=1024))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _reload_on_hangup(config, host, service)
        log.info("Serving %s at http://%s:%d", ", ".join(service.batcher.models), host, listener.getsockname()[1])
        if service.trial.temperature:
            log.info(
                "Each first list is drawn from the best %d, by weights of 1 / rank^%g",
                POOL,
                1 / service.trial.temperature,
            )
            stack.callback(_log_exploring_cost, service)
        settings = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
        uvicorn.Server(settings).run([listener])


def _log_exploring_cost(service: "SuggestionService") -> None:
    metrics = service.metrics
    log.info(
        "By the model's confidences, exploring gave up %.1f click(s) in %d lists. `offrl replay` measures it",
        metrics.clicks_given_up,
        metrics.drawn_lists,
    )
