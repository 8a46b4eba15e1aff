"""The learner's hold on its generators and scorers."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from offrl.corpus.dialogue import Example
from offrl.errors import UserError
from offrl.generation.decoding import Decoding
from offrl.online.actors import Batch
from offrl.tokens.tree import Row

_TOLERANCE = {True: 0.005, False: 0.25}
"""For the mean gap in a token's log-probability, in fp32 and in bf16."""
_AHEAD = 3
"""Batches in flight for each generator."""


class Remote(Protocol):
    """An object that may live in another process."""

    def call(self, method: str, *arguments: Any) -> Any:
        """Returns a promise at once. A promise may be the argument of another call."""

    def share(self, value: Any) -> Any:
        """A promise of `value`, stored once however many calls take it."""

    def wait(self, promise: Any) -> Any: ...


@dataclass(frozen=True)
class Crew:
    generators: Sequence[Remote]
    scorers: Sequence[Remote]
    tolerance: float | None = None

    def warm_up(self) -> None:
        for scorer, promise in [(scorer, scorer.call("warm_up")) for scorer in self.scorers]:
            scorer.wait(promise)

    def sync(self, model: Path, probe: Sequence[Row], expected: Sequence[Sequence[float]]) -> float:
        """Send every generator a model folder. Returns the largest gap from the learner's log-probabilities."""
        # As arrays, which a receiver reads in place.
        files = self.generators[0].share({path.name: np.fromfile(path, np.uint8) for path in model.glob("*.*")})
        worst = 0.0
        for generator, promise in [(each, each.call("sync", files, probe)) for each in self.generators]:
            found, exact = generator.wait(promise)
            gap = fmean(np.abs(np.concatenate(found) - np.concatenate(expected)))
            if not gap <= (tolerance := self.tolerance or _TOLERANCE[exact]):
                raise UserError(
                    f"After a weight sync, the generator's log-probabilities differ from the learner's by {gap:.3g} a "
                    f"token, above {tolerance:g}. Try compute.engine=tree or compute.precision=fp32, or raise "
                    "compute.sync_tolerance."
                )
            worst = max(worst, gap)
        return worst

    def collect(self, batches: Iterable[list[Example]], decoding: Decoding) -> Iterator[Batch]:
        """Scored replies, in order. A generator starts its next batch while a scorer takes its last."""
        flying: deque[Any] = deque()
        for index, examples in enumerate(batches):
            drawn = self.generators[index % len(self.generators)].call("generate", examples, decoding)
            flying.append(self.scorers[index % len(self.scorers)].call("score", drawn))
            if len(flying) > _AHEAD * len(self.generators):
                yield self.scorers[0].wait(flying.popleft())
        yield from map(self.scorers[0].wait, flying)
