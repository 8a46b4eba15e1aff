"""The runner on Ray: Data for fan-out, Train for process groups, and plain actors for the online loop."""

import logging
import os
import pickle
import re
import signal
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
import ray.data
from ray.train import RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer

from offrl.distributed.relay import forward_logs
from offrl.distributed.rendezvous import BoundTorchConfig, check_collective
from offrl.distributed.resources import Role
from offrl.distributed.runner import Lost, NotPlaced, Pool
from offrl.distributed.startup import keeping_handler
from offrl.errors import UserError, storage_fault
from offrl.storage.folder import Folder

if TYPE_CHECKING:
    from offrl.online.crew import Remote

_RETRIES = 3
_DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.WorkerCrashedError,
)
_COLLECTIVE_SECONDS = 24 * 3600
"""The other workers wait in a collective while the first collects a round."""


def _enter(role: Role, mailbox: Any) -> None:
    if not role.gpus:
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    from offrl.models.hardware import tune_process

    forward_logs(mailbox)
    tune_process(role.threads)


class _Host:
    """Holds a worker's object in an actor. A user's error travels as a value, so that Ray does not retry it."""

    def __init__(self, role: Role, mailbox: Any, build: Callable[[], Any]) -> None:
        _enter(role, mailbox)
        self._target = build()

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def call(self, method: str, *arguments: Any) -> Any:
        if failed := [argument for argument in arguments if isinstance(argument, UserError)]:
            return failed[0]
        try:
            return getattr(self._target, method)(*arguments)
        except UserError as error:
            return error
        except OSError as error:
            if isinstance(error, ConnectionError):
                raise
            return storage_fault(error)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        from offrl.models.hardware import release_memory

        results = [pickle.dumps(self.call("__call__", pickle.loads(item))) for item in batch["item"]]
        release_memory()
        return {"item": results}


def _raised(result: Any) -> Any:
    if isinstance(result, UserError):
        raise result
    return result


@dataclass(frozen=True)
class _Actor:
    handle: Any

    def call(self, method: str, *arguments: Any) -> Any:
        return self.handle.call.remote(method, *arguments)

    def share(self, value: Any) -> Any:
        return ray.put(value)

    def wait(self, promise: Any) -> Any:
        return _raised(ray.get(promise))


def _train_worker(config: dict[str, Any]) -> None:
    _enter(config["role"], config["mailbox"])
    check_collective(bool(config["role"].gpus))
    ray.get(config["work"])()


class OnRay:
    def __init__(self, mailbox: Any, scratch: Folder) -> None:
        """`scratch` is for Ray Train's bookkeeping, and every node must see it."""
        self._mailbox, self._scratch = mailbox, scratch
        self._shared: list[dict[str, str]] = []
        """While roles share GPUs: the node of each of the first role's actors, as a label selector."""
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        for name in ("ray.data", "ray.train"):
            logging.getLogger(name).setLevel(logging.CRITICAL)

    def pipe(self, pools: Sequence[Pool], items: Sequence[Any]) -> Iterator[Any]:
        # One block for each item, or a small job would reach only one actor.
        dataset = ray.data.from_items([pickle.dumps(item) for item in items], override_num_blocks=len(items))
        # The retry limits are deprecated, but without them a shard that kills its actor is tried for ever.
        with warnings.catch_warnings(action="ignore"):
            for role, build in pools:
                size = min(role.workers, len(items))
                dataset = dataset.map_batches(
                    _Host,
                    fn_constructor_args=(role, self._mailbox, build),
                    batch_size=None,
                    compute=ray.data.ActorPoolStrategy(size=size, max_tasks_in_flight_per_actor=1),
                    num_cpus=role.cpus,
                    num_gpus=role.gpus,
                    max_restarts=_RETRIES,
                    max_task_retries=_RETRIES,
                )
        try:
            for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
                yield from (_raised(pickle.loads(result)) for result in batch["item"])
        except _DEATHS as error:
            raise _lost_actor(error) from error

    def train(self, role: Role, work: Callable[[], None]) -> None:
        resources = {"CPU": role.cpus, **({"GPU": role.gpus} if role.gpus else {})}
        trainer = TorchTrainer(
            _train_worker,
            # By reference, or Train's controller would import transformers to read it.
            train_loop_config={"role": role, "mailbox": self._mailbox, "work": ray.put(work)},
            torch_config=BoundTorchConfig(backend="nccl" if role.gpus else "gloo", timeout_s=_COLLECTIVE_SECONDS),
            scaling_config=ScalingConfig(
                num_workers=role.workers,
                use_gpu=bool(role.gpus),
                resources_per_worker=resources,
                label_selector=self._shared[: role.workers] or None,
            ),
            # Under a name used before, Train would resume on its own.
            run_config=RunConfig(name=uuid.uuid4().hex, storage_path=self._scratch.uri),
        )
        try:
            with keeping_handler(signal.SIGINT):
                trainer.fit()
        except SystemExit as error:  # Train's answer to Ctrl-C, with status 0
            raise KeyboardInterrupt from error
        except (TrainingFailedError, *_DEATHS) as error:
            faults = [*getattr(error, "worker_failures", {}).values()] or [getattr(error, "controller_failure", error)]
            for fault in faults:
                _raised(fault)
            if "WorkerGroupStartupTimeout" in f"{faults[0]!r}":
                raise NotPlaced from error
            for fault in filter(_is_death, faults):
                raise Lost("A worker", "compute.pack_tokens or compute.workers", _gist(fault)) from error
            for fault in faults:
                _raised(storage_fault(fault) if isinstance(fault, OSError) else None)
            raise
        finally:
            with suppress(OSError):
                self._scratch.remove("")

    @contextmanager
    def actors(self, role: Role, build: Callable[[], Any]) -> Iterator[list["Remote"]]:
        host = ray.remote(num_cpus=role.cpus, num_gpus=role.gpus, max_restarts=_RETRIES)(_Host)
        # Left to Ray, the later roles would crowd onto an idle GPU, and NCCL refuses two workers on one.
        leads = not self._shared
        places: Sequence[Any] = self._shared or [None] * role.workers
        handles = [host.options(label_selector=place).remote(role, self._mailbox, build) for place in places]
        try:
            if role.gpus:  # placed before the next role asks for its share
                try:
                    nodes = ray.get([handle.node.remote() for handle in handles])
                except _DEATHS as error:
                    raise _lost_actor(error) from error
                if leads and role.gpus < 1:
                    self._shared = [{"ray.io/node-id": node} for node in nodes]
            yield [_Actor(handle) for handle in handles]
        finally:
            self._shared = [] if leads else self._shared
            for handle in handles:
                ray.kill(handle)


def _gist(fault: BaseException) -> str:
    return " ".join(f"{type(fault).__name__}: {fault}".split())[:200]


def _lost_actor(fault: BaseException) -> Lost:
    return Lost("An actor", "compute.actors or data.shard_size", _gist(fault))


def _is_death(fault: BaseException) -> bool:
    """A lost process or node, as against a fault in the code, which would only happen again."""
    if isinstance(fault, OSError) and not isinstance(fault, ConnectionError):  # a store that cannot be reached
        return False
    # Train and the collectives wrap what they caught, and keep only its text.
    text = f"{type(fault).__name__} {fault}"
    return isinstance(fault, _DEATHS) or bool(
        re.search("HealthCheck|WorkerGroupStartup|Connection|NCCL|gloo|Died", text)
    )
