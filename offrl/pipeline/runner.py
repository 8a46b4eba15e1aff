"""Where work runs. The pipeline sees only this protocol; `InProcess` is the twin of Ray that needs no start-up."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, Protocol

from offrl.core.errors import UserError
from offrl.pipeline.resources import Role

if TYPE_CHECKING:
    from offrl.training.rl.broadcast import Meeting
    from offrl.training.rl.rollout_pool import Remote
    from offrl.training.worker_group import WorkerGroup

log = logging.getLogger(__name__)
_RETRIES = 3
Pool = tuple[Role, Callable[[], Callable[[Any], Any]]]
"""Who works, and how each builds its worker, once."""


class Lost(Exception):
    """A process or node died."""

    def __init__(self, who: str, cause: str, memory_settings: str | None = None) -> None:
        """`memory_settings` are those to lower, if it may have died for lack of memory."""
        super().__init__(who, cause, memory_settings)
        self.who = who
        self.cause = cause
        self.memory_settings = memory_settings


def with_retries(attempt: Callable[[], None], progress: Callable[[], Any]) -> None:
    """Retries after a lost process. Only losses with no progress between them count, as nodes may be pre-empted."""
    failures = 0
    last_progress = progress()
    while True:
        try:
            return attempt()
        except Lost as loss:
            current = progress()
            failures = failures + 1 if current == last_progress else 1
            last_progress = current
            if failures > _RETRIES:
                advice = "Set compute.verbose=true to see the workers' logs."
                if loss.memory_settings:
                    advice = f"If it lacks memory, lower {loss.memory_settings}."
                raise UserError(f"{loss.who} keeps dying ({loss.cause}). {advice} Finished work is kept.") from loss
            log.warning("%s died (%s); the stage resumes from what it has stored", loss.who, loss.cause)


def items_of(result: Any) -> Iterator[Any]:
    return result if isinstance(result, Iterator) else iter([result])


class Runner(Protocol):
    """Runs work in parallel: on Ray, or in this process."""

    def pipe(self, pools: Sequence[Pool], items: Sequence[Any]) -> Iterator[Any]:
        """Each item's result after passing through every pool, in any order. The pools work at the same time.

        A worker that returns an iterator makes an item of each of its elements.
        """

    def warm_up(self, role: Role) -> None:
        """Hints that a pool of this role will be wanted later."""

    def train(self, role: Role, work: Callable[["WorkerGroup"], None]) -> None:
        """Run `work` on every worker of one process group. It must be safe to run again after a crash."""

    def actors(self, role: Role, build: Callable[[], Any]) -> AbstractContextManager[list["Remote"]]: ...

    def lane(self) -> AbstractContextManager["Runner"]:
        """A runner with its own processes, for another thread. This one gives up those that it holds."""

    def broadcast(self) -> Callable[[int], "Meeting"] | None:
        """How a learner sets up a collective with the actors, if they are in other processes."""


@dataclass(frozen=True)
class _Here:
    target: Any

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self.target, method)(*arguments)

    def share(self, value: Any) -> Any:
        return value

    def wait(self, promise: Any) -> Any:
        return promise


class InProcess:
    """Runs everything in this process, one thing at a time."""

    owns_process = False
    """Set by the `offrl` command. A notebook's allocator and rounding are not ours to change."""

    def pipe(self, pools: Sequence[Pool], items: Sequence[Any]) -> Iterator[Any]:
        results = iter(items)
        for _, build in pools:
            results = chain.from_iterable(map(items_of, map(build(), results)))
        return results

    def warm_up(self, role: Role) -> None:
        return None

    def train(self, role: Role, work: Callable[["WorkerGroup"], None]) -> None:
        from offrl.training.worker_group import WorkerGroup

        work(WorkerGroup())

    def actors(self, role: Role, build: Callable[[], Any]) -> AbstractContextManager[list["Remote"]]:
        return nullcontext([_Here(build())])

    def lane(self) -> AbstractContextManager["InProcess"]:
        raise UserError("search.parallel needs compute.runner=ray.")

    def broadcast(self) -> None:
        return None
