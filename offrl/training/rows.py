"""Training on padded rows, for encoders. They attend both ways, so their rows cannot share a tree."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from offrl.corpus.batching import by_length
from offrl.corpus.dialogue import Example
from offrl.training.dataset import Dataset
from offrl.training.learner import Learner
from offrl.training.objective import Objective, Totals

if TYPE_CHECKING:
    from offrl.corpus.shards import Shard

Unit = list[Any]
"""Rows that one term of the loss compares. Each has a `size` in tokens."""


@dataclass(frozen=True)
class Batch:
    turns: list[Unit]
    size: int

    @property
    def rows(self) -> list[Any]:
        return list(chain.from_iterable(self.turns))


class RowTask(Objective):
    network: nn.Module
    """From a batch and a request, which it ignores, to outputs."""
    body: Any
    """The pretrained model within the network."""

    @abstractmethod
    def units(self, example: Example, epoch: int) -> list[Unit]: ...

    @abstractmethod
    def export(self, weights: dict[str, Tensor], path: Path) -> None: ...

    def review(self, learner: Learner, train: Dataset, dev: Dataset) -> dict[str, float]:
        """Figures to log, beside the validation loss."""
        return {}

    def partition(self, dialogues: Sequence[list[Unit]], budget: int) -> list[list[Unit]]:
        units = list(chain.from_iterable(dialogues))
        sizes = [sum(row.size for row in unit) for unit in units]
        return [[units[index] for index in batch] for batch in by_length(sizes, budget)]

    def pack(self, turns: Sequence[Unit], device: torch.device) -> Batch:
        return Batch(list(turns), sum(row.size for unit in turns for row in unit))

    def totals(self, turns: Sequence[Unit]) -> Totals:
        return {"units": len(turns)}


@dataclass(frozen=True)
class RowCourse:
    task: RowTask
    learner: Learner
    train: Sequence["Shard"]
    dev: Sequence["Shard"]
    interruptible: bool = True

    def dataset(self, epoch: int) -> Dataset:
        return Dataset.of_shards(self.train, partial(self.task.units, epoch=epoch))

    def review(self, trained: dict[str, float], validate: bool) -> tuple[float | None, dict[str, float]]:
        if not validate:
            return None, {}
        dev = Dataset.of_shards(self.dev, partial(self.task.units, epoch=0))
        loss, figures = self.learner.mean_loss(dev), self.task.review(self.learner, self.dataset(0), dev)
        return (None, figures) if loss is None else (-loss, {"validation_loss": loss, **figures})

    def export(self, weights: dict[str, Tensor], path: Path) -> None:
        self.task.export(weights, path)
