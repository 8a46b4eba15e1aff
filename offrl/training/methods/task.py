"""A method on stored candidates: its dataset, its validation and its export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from offrl.data.shards import Shard
from offrl.models.metadata import ModelMetadata
from offrl.models.network import part
from offrl.training.dataset import Dataset
from offrl.training.learner import Learner
from offrl.training.methods.method import Method
from offrl.training.sampled_softmax import VocabSampler
from offrl.training.trainer import Evaluation

if TYPE_CHECKING:
    from offrl.models.language_model import LanguageModel


@dataclass
class MethodTask:
    """Trains a method on candidate shards, and validates it by its loss."""

    kind: str
    scorer: str
    method: Method[Any]
    model: "LanguageModel"
    learner: Learner
    train: Sequence[Shard]
    dev: Sequence[Shard]
    softmax_sample: int | None
    load_start: Callable[[], "LanguageModel"]
    """Gives the model that training started from."""
    bank_train: Sequence[Shard] = ()
    bank_dev: Sequence[Shard] = ()
    """The bank's scores at each turn, for a method that predicts clicks."""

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
        return ModelMetadata(self.kind, self.model.renderer.prompt_format, scorer=self.scorer)

    def export_start(self, weights: dict[str, Tensor], path: Path) -> None:
        """Exports the model that training started from, in place of one that collapsed."""
        start = self.load_start()
        start.save(path)
        ModelMetadata(self.kind, start.renderer.prompt_format).write(path)

    def export(self, weights: dict[str, Tensor], path: Path) -> None:
        self.model.save(path, part(weights, "lm."))
        self.method.export_head(part(weights, "head."), path)
        self.method.metadata(self.metadata).write(path)
