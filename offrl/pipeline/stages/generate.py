"""Steps that give each agent turn some replies: from a model, from a dataset, or from the logs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import StageFolder
from offrl.data.briefing import Briefing
from offrl.data.dialogue import Candidate, Example
from offrl.data.shards import Shard
from offrl.models.decoding.candidates import propose
from offrl.models.decoding.interface import SamplingParams
from offrl.models.endpoint.writer import EndpointWriter, Server
from offrl.models.metadata import ModelMetadata
from offrl.models.sources import local_source
from offrl.pipeline.stages.step import Step, Transform, Worker, model_folder
from offrl.rewards.encoders import Encoder


@dataclass(frozen=True)
class Generate(Step):
    """A model's replies."""

    name: ClassVar[str] = "generate"
    model: StageFolder | Folder | str
    samplings: tuple[SamplingParams, ...]
    metadata: ModelMetadata | None = None
    """For a model that is given by name."""
    briefing: Briefing | None = None

    @property
    def tool(self) -> Any:
        return self.model, self.metadata

    def engine_samplings(self) -> Sequence[SamplingParams]:
        return self.samplings

    def model_metadata(self) -> ModelMetadata:
        if isinstance(self.model, str):
            assert self.metadata
            return self.metadata
        return ModelMetadata.read(model_folder(self.model))

    def open(self, worker: Worker) -> Any:
        from offrl.models.decoding.engines import open_engine

        source = local_source(self.model, worker.stack) if isinstance(self.model, str) else worker.on_disk(self.model)
        return open_engine(source, worker.engine, worker.hardware, self.metadata)

    def apply(self, opened: Any, examples: list[Example]) -> list[Example]:
        return propose(opened, examples, self.samplings, self.briefing)


@dataclass(frozen=True)
class AskEndpoint(Step):
    """The replies of a model behind a URL."""

    name: ClassVar[str] = "ask"
    is_remote: ClassVar[bool] = True
    server: Server
    window: int
    max_new_tokens: int
    briefing: Briefing
    sampling: SamplingParams
    answers_all: bool = False
    """A turn that is refused gets an empty reply, as a row of the report needs."""

    @property
    def tool(self) -> Any:
        return self.server, self.window, self.max_new_tokens

    def open(self, worker: Worker) -> EndpointWriter:
        return EndpointWriter(self.server, self.window, self.max_new_tokens)

    def apply(self, opened: EndpointWriter, examples: list[Example]) -> list[Example]:
        answered = opened(examples, self.briefing, self.sampling)
        return list(map(_with_empty_replies, answered)) if self.answers_all else answered


def _with_empty_replies(example: Example) -> Example:
    written = example.by_turn()
    return example.dialogue.answered(lambda turn: written[turn][1:] or [Candidate(turn, 0, "")])


@dataclass(frozen=True)
class LoadCandidates(Step):
    """The candidates that came with the dialogues."""

    name: ClassVar[str] = "recall"
    verb: ClassVar[str] = "load"
    count: int | None

    def open(self, worker: Worker) -> Transform:
        return lambda examples: list(map(self._loaded, examples))

    def _loaded(self, example: Example) -> Example:
        dialogue = example.dialogue
        return dialogue.answered(lambda turn: dialogue.stored(turn)[: self.count]).with_gold_scored()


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
