"""Where a round's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from offrl.models.hardware import Hardware
from offrl.models.utilisation import memory_gb

GENERATOR = "generator"
SCORER = "scorer"


@dataclass(frozen=True)
class Work:
    """When an actor was busy, by the wall clock, and the memory that it then held."""

    role: str
    began: float
    ended: float
    memory_gb: float

    @classmethod
    def since(cls, began: float, role: str, hardware: Hardware) -> "Work":
        return cls(role, began, time.time(), memory_gb(hardware.device))


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of the spans' union."""
    total = 0.0
    reached = -float("inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


class RoundClock:
    """Times each part of a round."""

    def __init__(self, actors: dict[str, int]) -> None:
        self._actors = actors
        self._began = time.time()
        self._work: list[Work] = []
        self.seconds: dict[str, float] = defaultdict(float)
        self.counts: dict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.time()
        yield
        self.seconds[name] += time.time() - began

    @contextmanager
    def collecting(self, name: str) -> Iterator[list[Work]]:
        """Times a collection. Any time that the yielded list of work does not cover counts as waiting."""
        began = time.time()
        work = list[Work]()
        with self.timing(name):
            yield work
        spans = ((max(began, each.began), max(began, each.ended)) for each in work)
        self.seconds["waiting"] += max(0.0, time.time() - began - covered(spans))
        self._work += work

    def _of_roles(self, whole: float) -> dict[str, float]:
        """Each role's idle share, memory and speed. Overlapped work counts toward the round that trains on it."""
        metrics = {"learner_idle": (self.seconds["collection"] + self.seconds["validation"]) / whole}
        for role, actors in self._actors.items():
            work = [each for each in self._work if each.role == role]
            busy = sum(each.ended - each.began for each in work)
            metrics[f"{role}_idle"] = max(0.0, 1 - busy / (actors * whole))
            if busy:
                metrics[f"{role}_memory_gb"] = max(each.memory_gb for each in work)
                metrics[f"{role}_tokens_per_second"] = self.counts["reply_tokens"] * actors / busy
        return metrics

    def metrics(self) -> dict[str, float]:
        whole = time.time() - self._began
        overhead = (self.seconds["sync"] + self.seconds["waiting"]) / whole
        parts = {f"{name}_seconds": value for name, value in self.seconds.items()}
        return parts | self.counts | self._of_roles(whole) | {"round_seconds": whole, "overhead": overhead}
