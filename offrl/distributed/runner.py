"""Where work runs. The pipeline sees only this protocol; `InProcess` is the twin of Ray that needs no start-up."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from offrl.distributed.resources import Role

if TYPE_CHECKING:
    from offrl.online.crew import Remote


class Runner(Protocol):
    def map(self, role: Role, worker: Callable[[], Callable[[Any], Any]], items: Sequence[Any]) -> Iterator[Any]:
        """Each item's result, in any order. `worker` is built once in each process."""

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
    def map(self, role: Role, worker: Callable[[], Callable[[Any], Any]], items: Sequence[Any]) -> Iterator[Any]:
        return map(worker(), items)

    def train(self, role: Role, work: Callable[[], None]) -> None:
        work()

    def actors(self, role: Role, build: Callable[[], Any]) -> AbstractContextManager[list["Remote"]]:
        return nullcontext([_Here(build())])
