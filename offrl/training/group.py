"""The training workers as a group. With no process group, it is a group of one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


class Group:
    def __init__(self) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def sum(self, numbers: dict[str, float]) -> dict[str, float]:
        parts = self.gather(numbers)
        return {name: sum(part.get(name, 0.0) for part in parts) for name in sorted(set().union(*parts))}

    def lead(self, act: Callable[[], T]) -> T:
        """Only the first worker acts; all wait for it, and get its result."""
        result: Any = self.gather(act() if self.rank == 0 else None)[0]
        return result
