"""Training a method on stored rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from offrl.corpus.shards import Shard
from offrl.methods.method import Method
from offrl.models.card import Card
from offrl.training.dataset import Dataset
from offrl.training.learner import Learner


@dataclass
class OfflineCourse:
    method: Method[Any]
    learner: Learner
    train: Sequence[Shard]
    dev: Sequence[Shard]
    card: Card

    @property
    def interruptible(self) -> bool:
        return True

    def dataset(self, epoch: int) -> Dataset:
        return self.over(self.train)

    def over(self, shards: Sequence[Shard]) -> Dataset:
        self.method.prepare(shards)
        dataset = Dataset.of_shards(shards, self.method.turns)
        self.method.sample_columns(self.learner, dataset)
        self.method.dropped = 0
        return dataset

    def dropped(self) -> dict[str, float]:
        counted = self.learner.group.sum({"replies_too_long": self.method.dropped})
        return {name: count for name, count in counted.items() if count}

    def review(self, trained: dict[str, float], validate: bool) -> tuple[float | None, dict[str, float]]:
        dropped = self.dropped()
        merit, figures = self.method.validate(self.learner, self.dev) if validate else (None, {})
        return merit, figures | dropped

    def export(self, weights: dict[str, Tensor], path: Path) -> None:
        self.method.export(weights, path, self.card)
