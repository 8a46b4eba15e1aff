"""Steps that order given replies, by a language model, a critic or a selector."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

from offrl.core.config.labels import BASE, SELECTOR
from offrl.core.config.selection import SelectorTraining
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import StageFolder
from offrl.core.versions import versioned
from offrl.data.dialogue import Example
from offrl.data.shards import Shard, examples_of
from offrl.models.decoding.interface import top_k
from offrl.models.hardware import Hardware
from offrl.models.metadata import SelectorMetadata
from offrl.models.sources import model_identity
from offrl.models.tokens.truncation import Strategy
from offrl.pipeline.graph import Stage
from offrl.pipeline.stages.candidates import CandidateSource
from offrl.pipeline.stages.map import MapStage, add_map
from offrl.pipeline.stages.step import Step, Transform, Worker, model_folder
from offrl.pipeline.stages.train import TrainStage
from offrl.pipeline.stages.train_models import train_selector
from offrl.rewards.reply_metric import MetricFunction, ReplyMetric
from offrl.rewards.rule import LEARNED
from offrl.training.selector.groups import Distractors


@dataclass(frozen=True)
class Rank(Step):
    """Scores from a language model, or from its critic or head."""

    name: ClassVar[str] = "rank"
    model: StageFolder | Folder

    def open(self, worker: Worker) -> Transform:
        from offrl.suggest.scorers import open_scorer

        return open_scorer(worker.on_disk(self.model), worker.hardware).rank


@dataclass(frozen=True)
class Select(Step):
    """Scores from a selector."""

    name: ClassVar[str] = "select"
    reuses_texts: ClassVar[bool] = True
    model: StageFolder | Folder
    strategy: Strategy | None = None
    """In place of the one that it was trained with."""

    @property
    def tool(self) -> Any:
        return self.model

    def open(self, worker: Worker) -> Any:
        from offrl.training.selector.selector import Selector

        return Selector(worker.on_disk(self.model), worker.hardware)

    def apply(self, opened: Any, examples: list[Example]) -> list[Example]:
        return list(opened.rank(examples, self.strategy))


@dataclass(frozen=True)
class MatchWords(Step):
    """Scores from TF-IDF, as a selector's baseline."""

    name: ClassVar[str] = "match"
    train: tuple[Shard, ...]

    def open(self, worker: Worker) -> Transform:
        from offrl.evaluation.metrics.baselines import TfidfSelector

        return TfidfSelector(examples_of(self.train))


@dataclass(frozen=True)
class SampleNegatives(Step):
    """A group of right and wrong responses for each turn."""

    name: ClassVar[str] = "distract"
    verb: ClassVar[str] = "sample negatives"
    split: tuple[Shard, ...]
    count: int
    seed: int

    def open(self, worker: Worker) -> Transform:
        return Distractors(examples_of(self.split), self.count, self.seed)


@dataclass(frozen=True)
class LearnedReward(ReplyMetric):
    """A selector's chance of a click. It is described here because its model may be a stage's."""

    model: StageFolder | Folder
    name: str = LEARNED

    def version(self) -> Any:
        model = self.model
        return versioned(self.name, model.key if isinstance(model, StageFolder) else model_identity(model.uri))

    def open(self, hardware: Hardware, stack: ExitStack) -> MetricFunction:
        from offrl.training.selector.selector import Selector

        selector = Selector(stack.enter_context(model_folder(self.model).on_disk()), hardware)
        return lambda replies: selector.chances([(d.messages, c.turn, c.text) for d, c in replies])


@dataclass(frozen=True)
class JobSelector:
    """The main job's selector: one that it trains, or a finished one's folder."""

    reward: LearnedReward
    stage: TrainStage | None = None

    @property
    def stages(self) -> list[Stage]:
        return [self.stage] if self.stage else []


def job_selector(source: CandidateSource) -> JobSelector | None:
    """Loads the job's selector, or trains one on the base model's candidates and on logged clicks."""
    job = source.job
    settings = job.selector
    if settings is None:
        return None
    if settings.trained:
        SelectorMetadata.read(Folder.at(settings.trained))
        return JobSelector(LearnedReward(Folder.at(settings.trained)))
    wanted = job.candidates
    if not wanted.count and not source.data.samples["train"].logged:
        raise UserError("selector: candidates.count is 0, and the data holds no logged suggestions.")
    train, dev = (
        source.written_with_bertscore(split, wanted) if wanted.count else source.data.sampled_shards(split)
        for split in ("train", "dev")
    )
    training = SelectorTraining(**settings.identity("model", "trained", "length", "strategy"))
    strategy = Strategy(settings.length, **settings.strategy.identity())
    stage = train_selector(
        source.graph, SELECTOR, settings.model, training, strategy, job.seed, train, dev, job.reward.threshold
    )
    return JobSelector(LearnedReward(stage.store), stage)


def rank(source: CandidateSource, rankers: dict[str, TrainStage], selector: JobSelector | None) -> dict[str, MapStage]:
    """Adds stages in which each ranker orders the base model's candidates."""
    if not rankers and not selector:
        return {}
    title = f"{BASE}'s candidates to rank"
    settings = source.job.evaluate
    generated = source.generated(title, source.base, top_k(settings.ranked), source.data.shards(settings.split))
    listed = source.scoring.scored(title, generated)
    ranked = {
        label: add_map(source.graph, f"by {label}", Rank(model.store), [model.key], listed, [model])
        for label, model in rankers.items()
    }
    if selector:
        step = Select(selector.reward.model)
        identity = [source.scoring.versions[LEARNED]]
        ranked[SELECTOR] = add_map(source.graph, f"by {SELECTOR}", step, identity, listed, selector.stages)
    return ranked
