"""A method on stored candidates: its dataset, its validation and its export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from offrl.corpus.dialogue import GOLD, Example
from offrl.corpus.shards import Shard
from offrl.methods.ilql import IlqlMethod
from offrl.methods.method import Method
from offrl.models.critic import save_critic
from offrl.models.language_model import LanguageModel
from offrl.models.metadata import ModelMetadata
from offrl.models.network import ForwardRequest, part
from offrl.tokens.packing import SampleGroup
from offrl.training.dataset import Dataset
from offrl.training.learner import Learner
from offrl.training.sampled_softmax import VocabSampler
from offrl.training.trainer import Evaluation


@dataclass
class MethodTask:
    """Trains a method on candidate shards, and validates it by its loss."""

    kind: str
    method: Method[Any]
    model: LanguageModel
    learner: Learner
    train: Sequence[Shard]
    dev: Sequence[Shard]
    softmax_sample: int | None
    load_start: Callable[[], LanguageModel]
    """Gives the model that training started from."""

    def dataset(self, epoch: int) -> Dataset:
        return self.dataset_of(self.train)

    def dataset_of(self, shards: Sequence[Shard]) -> Dataset:
        self.method.prepare(shards)
        return self._ready(Dataset.of_shards(shards, self.method.groups))

    def _ready(self, dataset: Dataset) -> Dataset:
        if self.softmax_sample and self.softmax_sample < self.model.vocabulary:
            self.learner.vocab_sampler = VocabSampler(self.softmax_sample, self.model.vocabulary, dataset)
        self.method.builder.dropped = 0
        return dataset

    def dropped(self) -> dict[str, float]:
        counts = self.learner.workers.sum({"replies_too_long": self.method.builder.dropped})
        return {name: count for name, count in counts.items() if count}

    def evaluate(self, validate: bool) -> Evaluation:
        dropped = self.dropped()  # before validation adds its own
        return (self.validate() if validate else Evaluation()).plus(dropped)

    def validate(self) -> Evaluation:
        return Evaluation.of_loss(self.learner.mean_loss(Dataset.of_shards(self.dev, self.method.groups)))

    @property
    def metadata(self) -> ModelMetadata:
        return ModelMetadata(self.kind, self.model.renderer.prompt_format)

    def export(self, weights: dict[str, Tensor], path: Path) -> None:
        self.model.save(path, part(weights, "lm."))
        self.method.export_head(part(weights, "head."), path)
        self.method.metadata(self.metadata).write(path)


class CriticTask(MethodTask):
    """For ILQL, which trains a critic and leaves the policy as it was."""

    method: IlqlMethod

    def validate(self) -> Evaluation:
        """As a ranker: the mean reward of the candidate that it puts first."""
        rewards = []
        dataset = Dataset.of_shards(self.dev, self._without_gold)
        for pack, predictions in self.learner.infer(dataset, ForwardRequest(logprobs=False)):
            scores = self.method.ranking_scores(pack, predictions).split([len(group) for group in pack.groups])
            rewards += [group[int(own.argmax())].reward for group, own in zip(pack.groups, scores, strict=True)]
        sums = self.learner.workers.sum({"reward": sum(rewards), "turns": len(rewards)})
        if not sums["turns"]:
            return Evaluation()
        mean = sums["reward"] / sums["turns"]
        return Evaluation(mean, {"validation_pick_reward": mean})

    def _without_gold(self, example: Example) -> list[SampleGroup]:
        return self.method.groups(Example(example.dialogue, tuple(c for c in example.candidates if c.rank != GOLD)))

    def export(self, weights: dict[str, Tensor], path: Path) -> None:
        self.load_start().save(path)
        heads = part(weights, "head.") | self.method.targets.state_dict(prefix="q.")
        save_critic(path, self.model, part(weights, "lm."), heads)
        self.method.metadata(self.metadata).write(path)
