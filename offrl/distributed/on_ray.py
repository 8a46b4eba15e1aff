"""The runner on Ray: Data for fan-out, Train for process groups, and plain actors for the online loop."""

import gc
import logging
import pickle
import signal
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
import ray.data
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer

from offrl.config.parts import Compute
from offrl.distributed.failures import ACTOR_MEMORY, DEATHS, first_cause, lost
from offrl.distributed.ray_internals import stopper_of
from offrl.distributed.rendezvous import BoundTorchConfig, RayMeeting
from offrl.distributed.resources import Role
from offrl.distributed.runner import Lost, Pool
from offrl.distributed.startup import keeping_handler
from offrl.distributed.waiting import Wait
from offrl.distributed.workers import HEARTBEAT_SECONDS, HEARTBEATS, Host, PoolHost, WorkerSetup, train_worker
from offrl.errors import UserError
from offrl.models.devices import DeviceSpec
from offrl.storage.folder import Folder

if TYPE_CHECKING:
    from offrl.rl.rollout_pool import Remote
    from offrl.training.worker_group import WorkerGroup

_RETRIES = 3
_ANSWER_MINUTES = 24 * 60
"""A batch may rightly take hours on a CPU."""
_SHORTEST_COLLECTIVE_SECONDS = 300


def _raised(result: Any) -> Any:
    if isinstance(result, Exception):
        raise result
    return result


def _release_earlier_actors() -> None:
    """Ray Data ends an actor by dropping its handle, which the traceback of a failed pool keeps in a reference cycle.

    A driver that only waits collects no garbage, so those actors would hold the room that it waits for.
    """
    gc.collect()


@dataclass(frozen=True)
class _Actor:
    """A handle on a `Host`."""

    handle: Any

    def call(self, method: str, *arguments: Any) -> Any:
        return self.handle.call.remote(method, *arguments)

    def share(self, value: Any) -> Any:
        return ray.put(value)

    def wait(self, promise: Any) -> Any:
        wait = Wait("a generator or scorer to answer", _ANSWER_MINUTES, "Set compute.verbose=true to see its log.")
        return _raised(wait.get([promise])[0])


class _PoolWatch(logging.Handler):
    """Stops a dataset whose pools have no actors, for which Ray Data would wait for ever."""

    def __init__(self, dataset: Any, pools: int, wait: Wait) -> None:
        super().__init__()
        self._stop = stopper_of(dataset)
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


class OnRay:
    """The runner for an embedded Ray and for a cluster."""

    def __init__(self, mailbox: Any, scratch: Folder, device: DeviceSpec, compute: Compute) -> None:
        """`scratch` is for Ray Train's bookkeeping, and every node must see it."""
        self._setup = WorkerSetup(mailbox, device, compute.verbose)
        self._scratch = scratch
        self._wait_minutes = compute.wait_minutes
        self._collective_seconds = max(_SHORTEST_COLLECTIVE_SECONDS, round(60 * compute.wait_minutes))
        self._shared_nodes: list[str] = []
        """While roles share GPUs: the node of each of the first role's actors."""
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.print_on_execution_start = compute.verbose
        for name in ("ray.data", "ray.train"):
            logging.getLogger(name).setLevel(logging.INFO if compute.verbose else logging.CRITICAL)

    def pipe(self, pools: Sequence[Pool], items: Sequence[Any]) -> Iterator[Any]:
        _release_earlier_actors()
        # One block for each item, or a small job would reach only one actor.
        dataset = ray.data.from_items([pickle.dumps(item) for item in items], override_num_blocks=len(items))
        multiplies = any(role.reads for role, _ in pools)
        if multiplies:  # so that each new item moves on at once, in a block of its own
            dataset.context.target_max_block_size = 1
        # The retry limits are deprecated, but without them a shard that kills its actor is tried for ever.
        with warnings.catch_warnings(action="ignore"):
            for index, (role, build) in enumerate(pools):
                size = role.workers if multiplies else min(role.workers, len(items))
                retries = 0 if role.reads else _RETRIES
                dataset = dataset.map_batches(
                    PoolHost,
                    fn_constructor_args=(role, self._setup, build, index),
                    batch_size=1,
                    compute=ray.data.ActorPoolStrategy(size=size, max_tasks_in_flight_per_actor=1),
                    num_cpus=role.cpus,
                    num_gpus=role.gpus,
                    label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()}
                    if role.beside_driver
                    else None,
                    max_restarts=retries,
                    max_task_retries=retries,
                )
        wanted = " and ".join(str(role) for role, _ in pools)
        wait = Wait(f"room for the actors of a data stage, {wanted}", self._wait_minutes)
        try:
            with _PoolWatch(dataset, len(pools), wait).watching():
                for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
                    yield from (_raised(pickle.loads(result)) for result in batch["item"])
        except DEATHS as error:
            raise lost("An actor", ACTOR_MEMORY, error) from error

    def train(self, role: Role, work: Callable[["WorkerGroup"], None]) -> None:
        _release_earlier_actors()
        wait = Wait(f"room for the training workers, {role}", self._wait_minutes)
        while not self._fit(role, work):
            self._check_shared_nodes()
            wait.check()

    def _fit(self, role: Role, work: Callable[["WorkerGroup"], None]) -> bool:
        """False if the workers found no room."""
        resources = {"CPU": role.cpus, "GPU": role.gpus} if role.gpus else {"CPU": role.cpus}
        trainer = TorchTrainer(
            train_worker,
            # By reference, or Train's controller would import transformers to read it.
            train_loop_config={"role": role, "setup": self._setup, "work": ray.put(work)},
            torch_config=BoundTorchConfig(backend=self._setup.device.collective, timeout_s=self._collective_seconds),
            scaling_config=ScalingConfig(
                num_workers=role.workers,
                use_gpu=bool(role.gpus),
                resources_per_worker=resources,
                label_selector=self._selectors(role.workers) if self._shared_nodes else None,
            ),
            run_config=RunConfig(
                name=uuid.uuid4().hex,  # under a name used before, Train would resume on its own
                storage_path=self._scratch.uri,
                failure_config=FailureConfig(controller_failure_limit=0),  # or it would try to place them for ever
            ),
        )
        try:
            with keeping_handler(signal.SIGINT):
                trainer.fit()
        except SystemExit as error:  # Train's answer to Ctrl-C, with status 0
            raise KeyboardInterrupt from error
        except (TrainingFailedError, *DEATHS) as error:
            faults = [*getattr(error, "worker_failures", {}).values()] or [getattr(error, "controller_failure", error)]
            if "WorkerGroupStartupTimeout" in f"{faults[0]!r}":
                return False
            raise first_cause(faults) from None
        finally:
            with suppress(OSError):
                self._scratch.remove("")
        return True

    def broadcast(self) -> Callable[[int], RayMeeting]:
        return partial(RayMeeting.called, timeout=timedelta(seconds=self._collective_seconds))

    def _selectors(self, count: int) -> list[Any]:
        if not self._shared_nodes:
            return [None] * count
        return [{"ray.io/node-id": node} for node in self._shared_nodes[:count]]

    def _check_shared_nodes(self) -> None:
        """Whatever is pinned to a lost node would never be placed."""
        for node in ray.nodes():
            if node["NodeID"] in self._shared_nodes and not node["Alive"]:
                raise Lost(f"Node {node['NodeManagerAddress']}", "it held a generator")

    def _placed(self, role: Role, handles: list[Any]) -> list[str]:
        """The node of each actor, once all have one."""
        wait = Wait(f"room for the actor loop's {role}", self._wait_minutes)
        nodes = [handle.node_id.remote() for handle in handles]
        try:
            while ray.wait(nodes, num_returns=len(nodes), timeout=1)[1]:
                self._check_shared_nodes()
                wait.check()
            return list(ray.get(nodes))
        except DEATHS as error:
            raise lost("An actor", ACTOR_MEMORY, error) from error

    @contextmanager
    def actors(self, role: Role, build: Callable[[], Any]) -> Iterator[list["Remote"]]:
        """None is restarted, since it would have lost its weights: its death restarts the stage."""
        _release_earlier_actors()
        host = ray.remote(num_cpus=role.cpus, num_gpus=role.gpus)(Host)
        # Left to Ray, the later roles would crowd onto an idle GPU, and NCCL refuses two workers on one.
        leads = not self._shared_nodes
        handles = [
            host.options(label_selector=selector).remote(role, self._setup, build)
            for selector in self._selectors(role.workers)
        ]
        try:
            nodes = self._placed(role, handles)  # before the next role asks for its share
            if leads and 0 < role.gpus < 1:
                self._shared_nodes = nodes
            yield [_Actor(handle) for handle in handles]
        finally:
            if leads:
                self._shared_nodes = []
            for handle in handles:
                ray.kill(handle)
