"""A judge gives each reply a number, which is stored under its name. Rewards and metrics are both judges."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from offrl.corpus.dialogue import GOLD, Candidate, Dialogue, Example

if TYPE_CHECKING:
    from offrl.models.hardware import Hardware

Replies = Sequence[tuple[Dialogue, Candidate]]
Judging = Callable[[Replies], Sequence[float]]


class Judge(ABC):
    """Only a description, so that it can travel to workers."""

    name: str

    @abstractmethod
    def version(self) -> Any:
        """Changes whenever its numbers would."""

    @abstractmethod
    def open(self, hardware: "Hardware", stack: ExitStack) -> Judging: ...


def with_gold(replies: Replies) -> list[tuple[str, str]]:
    return [(candidate.text, dialogue.messages[candidate.turn].content) for dialogue, candidate in replies]


class Panel:
    def __init__(self, judges: Sequence[Judge], hardware: "Hardware", stack: ExitStack, gold: bool = True) -> None:
        """`gold` says whether gold replies are judged too."""
        self._opened, self._gold = {judge.name: judge.open(hardware, stack) for judge in judges}, gold

    def __call__(self, examples: Sequence[Example]) -> list[Example]:
        replies = [(e.dialogue, c) for e in examples for c in e.candidates if self._gold or c.rank != GOLD]
        values = {name: iter(judging(replies) if replies else ()) for name, judging in self._opened.items()}

        def judged(candidate: Candidate) -> Candidate:
            if not self._gold and candidate.rank == GOLD:
                return candidate
            return replace(candidate, measures=candidate.measures | {name: next(v) for name, v in values.items()})

        return [Example(example.dialogue, tuple(map(judged, example.candidates))) for example in examples]
