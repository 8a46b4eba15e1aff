"""Training on padded batches, for encoders. They attend both ways, so their samples cannot share a tree."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from offrl.core.batching import by_length
from offrl.data.dialogue import Example
from offrl.data.shards import Shard
from offrl.training.dataset import Dataset
from offrl.training.learner import Learner
from offrl.training.objective import Objective
from offrl.training.trainer import Evaluation

EncoderGroup = list[Any]
"""Samples that one term of the loss compares. Each has a `size` in tokens."""
_CENTRING_SHARDS = 8


@dataclass(frozen=True)
class PaddedBatch:
    """What an encoder's network takes, in place of a tree's pack."""

    groups: list[EncoderGroup]
    size: int

    @property
    def samples(self) -> list[Any]:
        return list(chain.from_iterable(self.groups))


class EncoderObjective(Objective):
    """An encoder with its loss: the selector or the state tracker."""

    network: nn.Module
    """From a batch and a request, which it ignores, to `scores`."""
    body: Any
    """The pretrained model within the network."""
    averages_groups = True
    centres_scores = False
    """Whether its loss fixes only differences, so that the mean score must be measured and taken off."""

    @abstractmethod
    def groups(self, example: Example, epoch: int) -> list[EncoderGroup]: ...

    @abstractmethod
    def export(self, weights: dict[str, Tensor], path: Path, mean_score: float) -> None: ...

    def partition(self, dialogues: Sequence[list[EncoderGroup]], budget: int) -> list[list[EncoderGroup]]:
        groups = list(chain.from_iterable(dialogues))
        sizes = [sum(sample.size for sample in group) for group in groups]
        return [[groups[index] for index in batch] for batch in by_length(sizes, budget)]

    def pack(self, groups: Sequence[EncoderGroup], device: torch.device) -> PaddedBatch:
        return PaddedBatch(list(groups), sum(sample.size for group in groups for sample in group))


@dataclass
class EncoderTask:
    """Trains an encoder on stored dialogues, and validates it by its loss."""

    objective: EncoderObjective
    learner: Learner
    train: Sequence[Shard]
    dev: Sequence[Shard]
    _mean_score: float = 0.0

    def dataset(self, epoch: int) -> Dataset:
        return Dataset.of_shards(self.train, partial(self.objective.groups, epoch=epoch))

    def evaluate(self, validate: bool) -> Evaluation:
        if not validate:
            return Evaluation()
        dev = Dataset.of_shards(self.dev, partial(self.objective.groups, epoch=0))
        evaluation = Evaluation.of_loss(self.learner.mean_loss(dev))
        if not self.objective.centres_scores:
            return evaluation
        self._mean_score = self._measure_mean_score()
        return evaluation.plus({"mean_logit": self._mean_score})

    def _measure_mean_score(self) -> float:
        train = self.dataset(0)
        some = replace(train, sizes=train.sizes[:_CENTRING_SHARDS])
        mine = [score for _, predictions in self.learner.infer(some) for score in predictions.scores.tolist()]
        return fmean(list(chain.from_iterable(self.learner.workers.gather(mine))) or [0])

    def export(self, weights: dict[str, Tensor], path: Path) -> None:
        self.objective.export(weights, path, self._mean_score)
