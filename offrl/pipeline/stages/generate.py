"""Steps that give each agent turn some replies: from a model, from a dataset, or from the logs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import StageFolder
from offrl.data.dialogue import STORED, Candidate, Example
from offrl.data.shards import Shard
from offrl.models.decoding.candidates import propose
from offrl.models.decoding.interface import SamplingParams
from offrl.pipeline.stages.step import Step, Transform, Worker
from offrl.rewards.encoders import Encoder


@dataclass(frozen=True)
class Generate(Step):
    """A model's replies."""

    name: ClassVar[str] = "generate"
    model: StageFolder | Folder
    samplings: tuple[SamplingParams, ...]

    @property
    def tool(self) -> Any:
        return self.model

    def engine_samplings(self) -> Sequence[SamplingParams]:
        return self.samplings

    def open(self, worker: Worker) -> Any:
        from offrl.models.decoding.engines import open_engine

        return open_engine(worker.on_disk(self.model), worker.engine, worker.hardware)

    def apply(self, opened: Any, examples: list[Example]) -> list[Example]:
        return propose(opened, examples, self.samplings)


@dataclass(frozen=True)
class LoadCandidates(Step):
    """The candidates that came with the dialogues, from a dataset of `offrl generate`."""

    name: ClassVar[str] = "recall"
    verb: ClassVar[str] = "load"
    count: int

    def open(self, worker: Worker) -> Transform:
        return lambda examples: list(map(self._loaded, examples))

    def _loaded(self, example: Example) -> Example:
        def stored(turn: int) -> list[Candidate]:
            found = example.dialogue.messages[turn].extra[STORED][: self.count]
            return [Candidate(turn, rank, **fields) for rank, fields in enumerate(found)]

        return example.dialogue.answered(stored).with_gold_scored()


@dataclass(frozen=True)
class MineReplies(Step):
    """Candidates from the stock replies of the training dialogues, already scored."""

    name: ClassVar[str] = "gather"
    verb: ClassVar[str] = "mine"
    encoder: Encoder
    train: tuple[Shard, ...]
    threshold: float
    count: int

    def open(self, worker: Worker) -> Transform:
        from offrl.rewards.scoring import Scorer
        from offrl.rewards.stock import StockReplies, sampled_replies

        scorer = Scorer(self.encoder, worker.hardware)
        # Made with the first shard, so that it counts in the stage's time.
        stock = cache(lambda: StockReplies(scorer.fast, sampled_replies(self.train), self.threshold))
        return lambda examples: stock().offer(examples, self.count, scorer.rough)


@dataclass(frozen=True)
class ScoreBank(Step):
    """The bank's replies that would have been a click at each turn, or nearly."""

    name: ClassVar[str] = "bank"
    verb: ClassVar[str] = "score bank"
    encoder: Encoder
    train: tuple[Shard, ...]
    threshold: float
    size: int

    def open(self, worker: Worker) -> Transform:
        from offrl.rewards.bank_scores import bank_replies, with_bank_scores
        from offrl.rewards.scoring import Scorer

        scorer = Scorer(self.encoder, worker.hardware)
        replies = bank_replies(self.train, self.size)
        return partial(
            with_bank_scores, replies=replies, metric=scorer.fast, threshold=self.threshold, rough=scorer.rough
        )


@dataclass(frozen=True)
class Retrieve(Step):
    """The replies of a baseline that needs no training."""

    name: ClassVar[str] = "retrieve"
    baseline: str
    train: tuple[Shard, ...]
    count: int

    def open(self, worker: Worker) -> Transform:
        from offrl.evaluation.metrics.baselines import BASELINES

        return BASELINES[self.baseline](self.train, self.count)
