"""What runs inside Ray's worker processes."""

import logging
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from itertools import count
from typing import Any

import ray

from offrl.models.devices import DeviceSpec
from offrl.pipeline.ray.board import DONE, Board
from offrl.pipeline.ray.failures import reported
from offrl.pipeline.ray.relay import forward_logs
from offrl.pipeline.resources import Role
from offrl.pipeline.runner import items_of

ITEMS = "items"
BUILD = "build"
WORK = "work"
"""Each of these, with a call's number, is a key of a board."""
HEARTBEATS = logging.getLogger("offrl.heartbeat")
HEARTBEAT_SECONDS = 5.0
_VERBOSE = {"VLLM_LOGGING_LEVEL": "INFO", "NCCL_DEBUG": "INFO"}
_QUIET = {"NCCL_DEBUG": "WARN"}
"""Without it, NCCL's errors carry no reason."""


@dataclass(frozen=True)
class WorkerSetup:
    """What every worker of a job is told as it starts."""

    mailbox: Any
    device: DeviceSpec
    verbose: bool

    def enter(self, role: Role) -> None:
        self.device.prepare_worker()
        for name, value in (_VERBOSE if self.verbose else _QUIET).items():
            os.environ.setdefault(name, value)
        forward_logs(self.mailbox)
        if role.reads:
            return
        from offrl.models.hardware import tune_process

        tune_process(role.threads)
        self.device.check(f"Node {ray.util.get_node_ip_address()}")


class Host:
    """Holds a worker's object in an actor. An error travels as a value, so that Ray does not retry it."""

    def __init__(self, role: Role, setup: WorkerSetup, build: Callable[[], Any]) -> None:
        self._role = role
        self._setup = setup
        self._build = build

    @cached_property
    def _target(self) -> Any:
        """The worker's object, built at the first call since Ray reports a failed constructor as a death."""
        self._setup.enter(self._role)
        return self._build()

    def node_id(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def call(self, method: str, *arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Exception):  # an earlier actor's
                return argument
        try:
            return getattr(self._target, method)(*arguments)
        except Exception as error:
            return reported(error, "An actor")


def _beat(setup: WorkerSetup, pool: int) -> None:
    """Starts a heartbeat, which tells the driver that a pool is working, not pending."""

    def beat() -> None:
        while True:
            HEARTBEATS.info("alive", extra={"pool": pool})
            time.sleep(HEARTBEAT_SECONDS)

    forward_logs(setup.mailbox)
    threading.Thread(target=beat, daemon=True).start()


def _release_memory() -> None:
    from offrl.models.hardware import release_memory

    release_memory()


class PoolHost(Host):
    """A host in one of Ray Data's pools."""

    def __init__(self, role: Role, setup: WorkerSetup, build: Callable[[], Any], pool: int) -> None:
        super().__init__(role, setup, build)
        _beat(setup, pool)

    def __call__(self, batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for item in batch["item"]:
            try:
                for result in items_of(self.call("__call__", pickle.loads(item))):
                    yield {"item": [pickle.dumps(result)]}
            except Exception as error:  # from within an iterator
                yield {"item": [pickle.dumps(reported(error, "An actor"))]}
        if not self._role.reads:
            _release_memory()


def with_models_imported() -> Callable[[Any], Any]:
    """A worker that does nothing but import what takes the others seconds."""
    import_module("offrl.models.decoding.tree_decoder")
    return str


class Feeder:
    """The source of a warm pool's dataset: the items of each call, as the driver posts them."""

    def __init__(self, board: Board) -> None:
        self._board = board

    def __call__(self, batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for call in count():
            yield from ({"call": [call], "item": [item]} for item in self._board.get((ITEMS, call)))


class WarmHost:
    """An actor of a warm pool. It builds a worker for each call, and lets go of it when that call is done."""

    def __init__(self, role: Role, setup: WorkerSetup, board: Board) -> None:
        self._role = role
        self._setup = setup
        self._board = board
        self._hosts: dict[int, Host] = {}
        _beat(setup, 0)

    def _build(self, call: int) -> Any:
        threading.Thread(target=self._drop_when_done, args=(call,), daemon=True).start()
        return ray.get(self._board.get((BUILD, call)))[0]()

    def _drop_when_done(self, call: int) -> None:
        with suppress(ray.exceptions.RayError):
            self._board.get((DONE, call))
            self._hosts.pop(call, None)
            _release_memory()

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        (call,) = batch["call"].tolist()
        host = self._hosts.get(call) or Host(self._role, self._setup, partial(self._build, call))
        self._hosts = {call: host}
        self._setup.device.prepare_worker()  # reading the item may import torch
        result = host.call("__call__", pickle.loads(batch["item"][0]))
        _release_memory()
        return {"item": [pickle.dumps(result)]}


def _end_with(board: Board) -> None:
    """Exits when the driver closes the board, which is how it stops workers in the middle of their work."""
    with suppress(ray.exceptions.RayError):
        board.get("never")
    os._exit(1)


def train_worker(config: dict[str, Any]) -> None:
    """Ray Train's entry point, on each worker of the process group. It runs the board's work until none is left."""
    from offrl.pipeline.ray.rendezvous import checked_group

    setup: WorkerSetup = config["setup"]
    board: Board = config["board"]
    threading.Thread(target=_end_with, args=(board,), daemon=True).start()
    try:
        setup.enter(config["role"])
        group = checked_group(setup.device)
        for call in count():
            posted = board.get((WORK, call))
            if not posted:
                return
            ray.get(posted[0])(group)
            _release_memory()
            group.barrier()
            if group.is_first:
                board.put((DONE, call))
    except Exception as error:
        raise reported(error, f"Training worker {ray.train.get_context().get_world_rank()}") from None
