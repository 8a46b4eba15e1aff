"""Pools of actors on Ray Data: a chain of them for one stage, or one that stays warm from stage to stage."""

import logging
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import ray
import ray.data

from offrl.core.errors import UserError
from offrl.pipeline.ray.board import DONE, Board, beside_driver
from offrl.pipeline.ray.failures import ACTOR_MEMORY, DEATHS, lost, raised
from offrl.pipeline.ray.ray_internals import stopper_of
from offrl.pipeline.ray.waiting import Wait
from offrl.pipeline.ray.workers import (
    BUILD,
    HEARTBEAT_SECONDS,
    HEARTBEATS,
    ITEMS,
    Feeder,
    PoolHost,
    WarmHost,
    WorkerSetup,
    with_models_imported,
)
from offrl.pipeline.resources import Role
from offrl.pipeline.runner import Lost, Pool

_RETRIES = 3


class _PoolWatch(logging.Handler):
    """Stops a dataset whose pools have no actors, for which Ray Data would wait for ever."""

    def __init__(self, stop: Callable[[], None], pools: int, wait: Wait) -> None:
        super().__init__()
        self._stop = stop
        self._unheard = set(range(pools))
        self._heard_at = time.monotonic()
        self._wait = wait
        self._ended = threading.Event()
        self._gave_up: UserError | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self._unheard.discard(record.__dict__["pool"])
        self._heard_at = time.monotonic()

    def _watch(self) -> None:
        while not self._ended.wait(1):
            if not self._unheard and time.monotonic() - self._heard_at < 4 * HEARTBEAT_SECONDS:
                self._wait.restart()
            try:
                self._wait.check()
            except UserError as error:
                self._gave_up = error
                self._stop()
                return

    @contextmanager
    def watching(self) -> Iterator[None]:
        HEARTBEATS.propagate = False
        HEARTBEATS.addHandler(self)
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            yield
        finally:
            self._ended.set()
            HEARTBEATS.removeHandler(self)
            if self._gave_up:
                raise self._gave_up


def _through(dataset: Any, host: type, role: Role, size: int, *arguments: Any) -> Any:
    retries = 0 if role.reads else _RETRIES
    # The retry limits are deprecated, but without them a shard that kills its actor is tried for ever.
    with warnings.catch_warnings(action="ignore"):
        return dataset.map_batches(
            host,
            fn_constructor_args=arguments,
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(size=size, max_tasks_in_flight_per_actor=1),
            num_cpus=role.cpus,
            num_gpus=role.gpus,
            label_selector=beside_driver() if role.beside_driver else None,
            max_restarts=retries,
            max_task_retries=retries,
        )


def _results(dataset: Any) -> Iterator[Any]:
    for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
        yield from (raised(pickle.loads(result)) for result in batch["item"])


@contextmanager
def _watched(stop: Callable[[], None], roles: Sequence[Role], minutes: float) -> Iterator[None]:
    wait = Wait(f"room for the actors of a data stage, {' and '.join(map(str, roles))}", minutes)
    try:
        with _PoolWatch(stop, len(roles), wait).watching():
            yield
    except DEATHS as error:
        raise lost("An actor", ACTOR_MEMORY, error) from error


def pipe_once(pools: Sequence[Pool], items: Sequence[Any], setup: WorkerSetup, minutes: float) -> Iterator[Any]:
    """Passes the items through a chain of pools, whose actors end with the last item."""
    # One block for each item, or a small job would reach only one actor.
    dataset = ray.data.from_items([pickle.dumps(item) for item in items], override_num_blocks=len(items))
    multiplies = any(role.reads for role, _ in pools)
    if multiplies:  # so that each new item moves on at once, in a block of its own
        dataset.context.target_max_block_size = 1
    for index, (role, build) in enumerate(pools):
        size = role.workers if multiplies else min(role.workers, len(items))
        dataset = _through(dataset, PoolHost, role, size, role, setup, build, index)
    with _watched(stopper_of(dataset), [role for role, _ in pools], minutes):
        yield from _results(dataset)


class WarmPool:
    """One streaming dataset that many stages feed in turn, so that its actors import torch only once."""

    def __init__(self, role: Role, size: int, setup: WorkerSetup) -> None:
        self.role = role
        self.size = size
        self._board = Board.new()
        self._calls = 0
        dataset = ray.data.from_items([b""])
        dataset.context.target_max_block_size = 1
        dataset = _through(dataset, Feeder, Role(1, 1, reads=True, beside_driver=True), 1, self._board)
        dataset = _through(dataset, WarmHost, role, size, role, setup, self._board)
        self._stop = stopper_of(dataset)
        self._results = _results(dataset)
        self._warming: threading.Thread | None = None

    def warm_up(self, minutes: float) -> None:
        """Starts the actors and their imports now, while the caller goes on."""

        def start() -> None:
            with suppress(Exception):  # the first real call then finds that the pool has ended
                list(self._map(with_models_imported, [""] * self.size, minutes))

        self._warming = threading.Thread(target=start, daemon=True)
        self._warming.start()

    def map(self, build: Callable[[], Any], items: Sequence[Any], minutes: float) -> Iterator[Any]:
        """Yields each item's result. After a failure, the pool must be closed."""
        if self._warming:
            self._warming.join()
        return self._map(build, items, minutes)

    def _map(self, build: Callable[[], Any], items: Sequence[Any], minutes: float) -> Iterator[Any]:
        call = self._calls
        self._calls += 1
        self._board.put((BUILD, call), [ray.put(build)])  # by reference, or the board would import what it names
        self._board.put((ITEMS, call), [pickle.dumps(item) for item in items])
        answered = 0
        with _watched(self._stop, [self.role], minutes):
            for result in islice(self._results, len(items)):
                answered += 1
                yield result
        if answered < len(items):
            raise Lost("An actor", "its pool ended early")
        self._board.put((DONE, call))

    def close(self) -> None:
        self._stop()
        self._board.close()
        if self._warming:
            self._warming.join()
