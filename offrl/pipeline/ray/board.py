"""A place where the driver leaves work for processes that outlive a stage, and they say that it is done."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import ray

DONE = "done"


def beside_driver() -> dict[str, str]:
    """A label selector for the driver's node."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


class _Notes:
    def __init__(self) -> None:
        self._notes: dict[Hashable, asyncio.Future[Any]] = defaultdict(asyncio.Future)

    async def put(self, key: Hashable, value: Any) -> None:
        self._notes[key].set_result(value)

    async def get(self, key: Hashable) -> Any:
        return await asyncio.shield(self._notes[key])


@dataclass(frozen=True)
class Board:
    """Values by key, each written once."""

    handle: Any

    @classmethod
    def new(cls) -> "Board":
        return cls(ray.remote(num_cpus=0, max_concurrency=1 << 14, label_selector=beside_driver())(_Notes).remote())

    def put(self, key: Hashable, value: Any = None) -> None:
        self.handle.put.remote(key, value)

    def promise(self, key: Hashable) -> Any:
        return self.handle.get.remote(key)

    def get(self, key: Hashable) -> Any:
        """Waits for the value. Raises RayActorError once the board is closed."""
        return ray.get(self.promise(key))

    def close(self) -> None:
        ray.kill(self.handle)
