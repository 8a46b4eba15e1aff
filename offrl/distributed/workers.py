"""What runs inside Ray's worker processes."""

import logging
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ray

from offrl.distributed.failures import reported
from offrl.distributed.relay import forward_logs
from offrl.distributed.resources import Role
from offrl.distributed.runner import items_of
from offrl.models.devices import DeviceSpec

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
        """Built at the first call, since Ray reports a failed constructor as a death."""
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


class PoolHost(Host):
    """A host in one of Ray Data's pools. Its heartbeat tells the driver that the pool is working, not pending."""

    def __init__(self, role: Role, setup: WorkerSetup, build: Callable[[], Any], pool: int) -> None:
        super().__init__(role, setup, build)
        forward_logs(setup.mailbox)
        threading.Thread(target=self._beat, args=(pool,), daemon=True).start()

    def _beat(self, pool: int) -> None:
        while True:
            HEARTBEATS.info("alive", extra={"pool": pool})
            time.sleep(HEARTBEAT_SECONDS)

    def __call__(self, batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for item in batch["item"]:
            try:
                for result in items_of(self.call("__call__", pickle.loads(item))):
                    yield {"item": [pickle.dumps(result)]}
            except Exception as error:  # from within an iterator
                yield {"item": [pickle.dumps(reported(error, "An actor"))]}
        if not self._role.reads:
            from offrl.models.hardware import release_memory

            release_memory()


def train_worker(config: dict[str, Any]) -> None:
    """Ray Train's entry point, on each worker of the process group."""
    from offrl.distributed.rendezvous import checked_group

    setup: WorkerSetup = config["setup"]
    try:
        setup.enter(config["role"])
        ray.get(config["work"])(checked_group(setup.device))
    except Exception as error:
        raise reported(error, f"Training worker {ray.train.get_context().get_world_rank()}") from None
