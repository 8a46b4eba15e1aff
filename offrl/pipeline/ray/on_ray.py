"""The runner on Ray: Data for fan-out, Train for process groups, and plain actors for the online loop."""

import copy
import gc
import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
import ray.data

from offrl.core.config.parts import Compute
from offrl.core.storage.folder import Folder
from offrl.models.devices import DeviceSpec
from offrl.pipeline.ray.data_pools import WarmPool, pipe_once
from offrl.pipeline.ray.failures import ACTOR_MEMORY, DEATHS, lost, raised
from offrl.pipeline.ray.relay import deliver
from offrl.pipeline.ray.rendezvous import RayMeeting
from offrl.pipeline.ray.train_group import TrainGroup
from offrl.pipeline.ray.waiting import Wait
from offrl.pipeline.ray.workers import Host, WorkerSetup
from offrl.pipeline.resources import Role
from offrl.pipeline.runner import Lost, Pool
from offrl.training.worker_group import WorkerGroup

if TYPE_CHECKING:
    from offrl.training.rl.rollout_pool import Remote

_ANSWER_MINUTES = 24 * 60
"""A batch may rightly take hours on a CPU."""
_SHORTEST_COLLECTIVE_SECONDS = 300


@dataclass(frozen=True)
class _Actor:
    handle: Any

    def call(self, method: str, *arguments: Any) -> Any:
        return self.handle.call.remote(method, *arguments)

    def share(self, value: Any) -> Any:
        return ray.put(value)

    def wait(self, promise: Any) -> Any:
        wait = Wait("a generator or scorer to answer", _ANSWER_MINUTES, "Set compute.verbose=true to see its log.")
        return raised(wait.get([promise])[0])


class OnRay:
    """The runner for an embedded Ray and for a cluster."""

    def __init__(
        self, mailbox: Any, scratch: Folder, device: DeviceSpec, compute: Compute, has_room_to_idle: bool = False
    ) -> None:
        """`scratch` is for Ray Train's bookkeeping, and every node must see it.

        Processes stay warm until another role starts, or with `has_room_to_idle` until the runner is closed.
        """
        self._has_room_to_idle = has_room_to_idle
        self._pool: WarmPool | None = None
        self._group: TrainGroup | None = None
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

    def close(self) -> None:
        self._close_pool()
        self._close_group()

    def _close_pool(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = None

    def _close_group(self) -> None:
        if self._group:
            self._group.close()
        self._group = None

    def _make_room(self) -> None:
        if not self._has_room_to_idle:
            self.close()
        # Ray Data ends an actor by dropping its handle, which the traceback of a failed pool keeps in a cycle.
        gc.collect()

    def warm_up(self, role: Role) -> None:
        if self._has_room_to_idle and not self._pool:
            self._pool = WarmPool(role, role.workers, self._setup)
            self._pool.warm_up(self._wait_minutes)

    def pipe(self, pools: Sequence[Pool], items: Sequence[Any]) -> Iterator[Any]:
        (role, build), *others = pools
        if others or role.reads or not role.stays_warm:
            self._close_pool()
            self._make_room()
            yield from pipe_once(pools, items, self._setup, self._wait_minutes)
            return
        size = min(role.workers, len(items))
        if not (self._pool and self._pool.role == role and self._pool.size >= size):
            self._close_pool()
            self._make_room()
            self._pool = WarmPool(role, size, self._setup)
        try:
            yield from self._pool.map(build, items, self._wait_minutes)
        except BaseException:
            self._close_pool()
            raise

    def train(self, role: Role, work: Callable[[WorkerGroup], None]) -> None:
        wait = Wait(f"room for the training workers, {role}", self._wait_minutes)
        while not self._group_for(role).run(work):
            self._check_shared_nodes()
            wait.check()
        deliver(self._setup.mailbox)  # before the next stage's lines

    def _group_for(self, role: Role) -> TrainGroup:
        group = self._group
        if group and not group.has_ended and replace(group.role, takes_turns=role.takes_turns) == role:
            return group
        self._close_group()
        self._make_room()
        selectors = self._selectors(role.workers) if self._shared_nodes else None
        self._group = TrainGroup(role, self._setup, self._scratch, self._collective_seconds, selectors)
        return self._group

    def lane(self) -> AbstractContextManager["OnRay"]:
        self.close()
        gc.collect()
        lane = copy.copy(self)
        lane._scratch = self._scratch / uuid.uuid4().hex
        lane._has_room_to_idle = False
        return closing(lane)

    def broadcast(self) -> Callable[[int], RayMeeting]:
        return partial(RayMeeting.called, timeout=timedelta(seconds=self._collective_seconds))

    def _selectors(self, count: int) -> list[Any]:
        if not self._shared_nodes:
            return [None] * count
        return [{"ray.io/node-id": node} for node in self._shared_nodes[:count]]

    def _check_shared_nodes(self) -> None:
        """Raises `Lost` if a shared node died, since whatever is pinned to it would never be placed."""
        for node in ray.nodes():
            if node["NodeID"] in self._shared_nodes and not node["Alive"]:
                raise Lost(f"Node {node['NodeManagerAddress']}", "it held a generator")

    def _placed(self, role: Role, handles: list[Any]) -> list[str]:
        """Waits until every actor is placed, and returns their nodes."""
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
        """Starts a role's actors. A death restarts the stage, since a restarted actor would have no weights."""
        self._make_room()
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
            if not self._has_room_to_idle:
                self._close_group()  # its workers were placed beside these
            if leads:
                self._shared_nodes = []
            for handle in handles:
                ray.kill(handle)
