"""The training workers as a group."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def added(parts: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: sum(part.get(name, 0.0) for part in parts) for name in sorted(set().union(*parts))}


class WorkerGroup:
    """Messages among the training workers. With no process group, it is one worker in the caller's process.

    Messages use a Gloo group of their own. Over NCCL, a waiting worker would spin on a GPU that a generator shares.
    """

    def __init__(self, control: dist.ProcessGroup | None = None) -> None:
        self._control = control
        self.rank = control.rank() if control else 0
        self.size = control.size() if control else 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def is_distributed(self) -> bool:
        """Whether the runner made a process group, which DeepSpeed needs."""
        return self._control is not None

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._control)
        return values

    def barrier(self) -> None:
        self.gather(None)

    def sum(self, numbers: dict[str, float]) -> dict[str, float]:
        return added(self.gather(numbers))

    def lead(self, act: Callable[[], T]) -> T:
        """Runs `act` on the first worker, and gives its result to all."""
        result: Any = self.gather(act() if self.is_first else None)[0]
        return result
