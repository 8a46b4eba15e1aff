"""A number for each reply, stored under a name. Reward functions and evaluation metrics both have this form."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from offrl.data.dialogue import GOLD, Candidate, Dialogue, Example

if TYPE_CHECKING:
    from offrl.models.hardware import Hardware

Replies = Sequence[tuple[Dialogue, Candidate]]
MetricFunction = Callable[[Replies], Sequence[float]]


class ReplyMetric(ABC):
    """A reward function or metric. It is only a description until it is opened, so that it can travel to workers."""

    name: str

    @abstractmethod
    def version(self) -> Any:
        """Changes whenever its numbers would."""

    @abstractmethod
    def open(self, hardware: "Hardware", stack: ExitStack) -> MetricFunction: ...


def with_gold(replies: Replies) -> list[tuple[str, str]]:
    return [(candidate.text, dialogue.messages[candidate.turn].content) for dialogue, candidate in replies]


class MetricSet:
    """Several reply metrics, loaded and ready to measure."""

    def __init__(
        self, metrics: Sequence[ReplyMetric], hardware: "Hardware", stack: ExitStack, gold: bool = True
    ) -> None:
        """`gold` says whether gold replies are measured too."""
        self._opened = {metric.name: metric.open(hardware, stack) for metric in metrics}
        self._gold = gold

    def __call__(self, examples: Sequence[Example]) -> list[Example]:
        replies = [(e.dialogue, c) for e in examples for c in e.candidates if self._gold or c.rank != GOLD]
        values = {name: iter(function(replies) if replies else ()) for name, function in self._opened.items()}

        def measured(candidate: Candidate) -> Candidate:
            if not self._gold and candidate.rank == GOLD:
                return candidate
            return replace(candidate, measures=candidate.measures | {name: next(v) for name, v in values.items()})

        return [Example(example.dialogue, tuple(map(measured, example.candidates))) for example in examples]
