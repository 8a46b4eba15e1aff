"""Several servers behind one address, on Ray Serve: on this machine, or on a cluster."""

import logging
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from offrl.core.config.loading import checked
from offrl.core.config.section import Count, Fraction, Location, NotNegative, Positive, Section
from offrl.core.errors import UserError
from offrl.core.storage.feedback_store import open_feedback
from offrl.core.storage.folder import Folder
from offrl.pipeline.ray.startup import embedded, keeping_handler, require_training_extra
from offrl.serving.server import ServerConfig
from offrl.serving.trial import Trial, Unit
from offrl.suggest.exploring import TEMPERATURE

log = logging.getLogger(__name__)


class Replicated(Section):
    """The `args` of a Ray Serve application. Each means what the flag of `offrl serve` does."""

    model: Location
    compare: Location | None = None
    log: Location | None = None
    pilot: Fraction = 0.0
    split: Fraction = 0.0
    by: Unit = "conversation"
    origins: tuple[str, ...] = ()
    explore: bool = False
    temperature: Annotated[float, Field(ge=0.1, le=10)] = TEMPERATURE
    capacity: Count = 64
    replicas: Count = 2
    cpus: Positive = 2
    gpus: NotNegative = 0
    options: dict[str, Any] = Field(default={})


def _open(config: ServerConfig, threads: int, stack: ExitStack) -> tuple[Any, Callable[[], bool]]:
    import torch

    torch.set_num_threads(threads)
    app, service = config.open(stack)
    return app, lambda: service.batcher.alive


def _application(config: ServerConfig, replicas: int, cpus: float, gpus: float) -> Any:
    from offrl.pipeline.ray.on_serve import application

    return application(partial(_open, config, max(1, int(cpus))), replicas, cpus, gpus, config.capacity)


def build(args: dict[str, Any]) -> Any:
    """Builds the application that Ray Serve's `import_path` names."""
    given = checked(Replicated, args, "args")
    if given.log and given.log.endswith(".jsonl"):
        raise UserError(
            "args.log: replicas on several nodes need a folder that all can write, such as s3://BUCKET/clicks."
        )
    trial = Trial(given.pilot, given.split, given.temperature if given.explore else None, given.by)
    config = ServerConfig(
        [given.model, *filter(None, [given.compare])], given.log, trial, given.capacity, given.options, given.origins
    )
    config.check("a cluster")
    return _application(config, given.replicas, given.cpus, given.gpus)


def serve_replicas(config: ServerConfig, host: str, port: int, replicas: int) -> None:
    """SIGHUP loads the models again from the same paths, a replica at a time."""
    require_training_extra(("ray",))
    config.check(host)
    if not port:
        raise UserError("--replicas needs a --port other than 0.")
    if config.log:
        open_feedback(config.log)
    import torch

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    gpus = 0 if config.options.get("device") == "cpu" else torch.cuda.device_count()
    if config.options.get("device", "auto") not in ("auto", "cpu", "cuda"):
        raise UserError("--replicas shares out the GPUs itself. Use --device cuda, and CUDA_VISIBLE_DEVICES.")
    share = 1 / -(-replicas // gpus) if gpus else 0
    config = replace(config, models=[Folder.at(model).uri for model in config.models])
    reload = threading.Event()
    with ExitStack() as stack:
        stack.enter_context(embedded(max(cores, replicas), gpus))
        from offrl.pipeline.ray.on_serve import deploy, listening

        stack.enter_context(listening(host, port))
        built = partial(_application, config, replicas, max(1, cores // replicas), int(100 * share) / 100)
        deploy(built())
        stack.enter_context(keeping_handler(signal.SIGHUP))
        signal.signal(signal.SIGHUP, lambda *_: reload.set())
        log.info("Serving %d replicas at http://%s:%d", replicas, host, port)
        while reload.wait():
            reload.clear()
            try:
                config.check(host)
                deploy(built())
                log.info("Every replica has loaded the models again")
            except UserError as error:
                log.warning("The old models stay: %s", error)
