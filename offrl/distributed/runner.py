"""Where work runs. The pipeline sees only this protocol; `InProcess` is the twin of Ray that needs no start-up."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from offrl.distributed.resources import Role
from offrl.errors import UserError

if TYPE_CHECKING:
    from offrl.online.crew import Remote

log = logging.getLogger(__name__)
_RETRIES = 3
Pool = tuple[Role, Callable[[], Callable[[Any], Any]]]
"""Who works, and how each builds its worker, once."""


class Lost(Exception):
    """A process or node died. The arguments say who, which settings would save memory, and what Ray saw."""


class NotPlaced(Exception):
    """The cluster has had no room for the workers for a while."""


def despite_losses(attempt: Callable[[], None], progress: Callable[[], Any]) -> None:
    """A pre-emptible cluster loses any number of nodes, so only losses with no progress between them count."""
    losses, before = 0, progress()
    while True:
        try:
            return attempt()
        except NotPlaced:
            log.warning("Still waiting for the cluster to have room for the training workers")
        except Lost as error:
            (who, settings, cause), now = error.args, progress()
            losses, before = 1 + losses * (now == before), now
            if losses > _RETRIES:
                raise UserError(
                    f"{who} keeps dying ({cause}). If it lacks memory, lower {settings}. Finished work is kept."
                ) from error
            log.warning("%s died (%s); the stage resumes from what it has stored", who, cause)


class Runner(Protocol):
    def pipe(self, pools: Sequence[Pool], items: Sequence[Any]) -> Iterator[Any]:
        """Each item's result after passing through every pool, in any order. The pools work at the same time."""

    def train(self, role: Role, work: Callable[[], None]) -> None:
        """Run `work` on every worker of one process group. It must be safe to run again after a crash."""

    def actors(self, role: Role, build: Callable[[], Any]) -> AbstractContextManager[list["Remote"]]: ...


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
    def pipe(self, pools: Sequence[Pool], items: Sequence[Any]) -> Iterator[Any]:
        results = iter(items)
        for _, build in pools:
            results = map(build(), results)
        return results

    def train(self, role: Role, work: Callable[[], None]) -> None:
        work()

    def actors(self, role: Role, build: Callable[[], Any]) -> AbstractContextManager[list["Remote"]]:
        return nullcontext([_Here(build())])
