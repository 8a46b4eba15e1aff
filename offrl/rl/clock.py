"""Where a round's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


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

    def __init__(self) -> None:
        self._began = time.time()
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.time()
        yield
        self.seconds[name] += time.time() - began

    @contextmanager
    def collecting(self, name: str) -> Iterator[list[tuple[float, float]]]:
        """Time in which no actor was busy, by the spans added to the list, is waiting."""
        began = time.time()
        busy = list[tuple[float, float]]()
        with self.timing(name):
            yield busy
        self.seconds["waiting"] += max(0.0, time.time() - began - covered(busy))

    def metrics(self) -> dict[str, float]:
        whole = time.time() - self._began
        overhead = (self.seconds["sync"] + self.seconds["waiting"]) / whole
        parts = {f"{name}_seconds": value for name, value in self.seconds.items()}
        return parts | {"round_seconds": whole, "overhead": overhead}
