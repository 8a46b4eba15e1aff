"""The held-out replies of models that predict clicks, and of their baseline."""

from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar

from offrl.core.config.labels import LIVE, WORDS
from offrl.core.storage.folder import Folder
from offrl.core.versions import versioned
from offrl.data.shards import Shard
from offrl.models.decoding.interface import top_k
from offrl.models.metadata import CLICK_HEAD, ModelMetadata
from offrl.models.sources import model_identity
from offrl.pipeline.settings import prompt_format_of
from offrl.pipeline.stages.candidates import CandidateSource
from offrl.pipeline.stages.generate import Generate
from offrl.pipeline.stages.index import index_of, served_pools
from offrl.pipeline.stages.map import MapStage, add_map
from offrl.pipeline.stages.step import Step, Transform, Worker
from offrl.pipeline.stages.train import TrainStage
from offrl.suggest.guard_file import required_guard
from offrl.training.methods.click_loss import BANK, Click
from offrl.training.methods.registry import METHODS


@dataclass(frozen=True)
class ChooseByWords(Step):
    """The lists of the word baseline, which each worker trains for itself."""

    name: ClassVar[str] = "words"
    verb: ClassVar[str] = "word baseline"
    bank: tuple[Shard, ...]
    threshold: float
    roles: tuple[str, ...]
    count: int
    seed: int

    def open(self, worker: Worker) -> Transform:
        from offrl.evaluation.metrics.word_baseline import WordClicks

        # Trained with the first shard, so that it counts in the stage's time.
        model = cache(lambda: WordClicks(self.bank, self.threshold, self.roles, self.count, self.seed))
        return lambda examples: model()(examples)


@dataclass(frozen=True)
class ProposeAsExported(Step):
    """The list of a click model from another run, with its own bank and guard."""

    name: ClassVar[str] = "propose"
    model: Folder
    count: int

    def open(self, worker: Worker) -> Transform:
        from offrl.suggest.pipeline import SuggestionPipeline

        pipeline = SuggestionPipeline.of_model(worker.on_disk(self.model), required_guard(self.model), worker.hardware)
        return partial(pipeline.for_every_turn, count=self.count)


def live_replies(source: CandidateSource, model: str) -> MapStage:
    """What `held_out_replies` gives, for a model that an earlier job made."""
    job = source.job
    folder = Folder.at(model)
    count = job.evaluate.top_k
    step: Step = Generate(folder, top_k(count))
    if ModelMetadata.of_writer(folder).scorer == CLICK_HEAD:
        step = ProposeAsExported(folder, count)
    identity = [LIVE, model_identity(model), count, job.compute.engine]
    split = job.evaluate.split
    return add_map(source.graph, f"{LIVE} on {split}", step, identity, source.data.shards(split))


def held_out_replies(source: CandidateSource, label: str, model: TrainStage) -> MapStage:
    """A model's greedy reply and beams. For a click model, the list that a server would show."""
    job = source.job
    title = f"{label} on {job.evaluate.split}"
    shards = source.data.shards(job.evaluate.split)
    count = job.evaluate.top_k
    if METHODS[model.spec.kind].scorer != CLICK_HEAD:
        return source.generated(title, model, top_k(count), shards)
    return served_pools(source, model, index_of(source, label, model), title, shards, count=count)


def validation_replies(source: CandidateSource, label: str, model: TrainStage) -> MapStage:
    """A model's scored first reply on the dialogues that training validates on."""
    if METHODS[model.spec.kind].scorer != CLICK_HEAD:
        return source.on_dev(label, model)
    title = f"{label} for validation"
    replies = served_pools(source, model, index_of(source, label, model), title, source.validation_shards, count=1)
    return source.scoring.scored(title, replies)


def word_replies(source: CandidateSource) -> MapStage:
    job = source.job
    sizes = [method.bank for method in job.methods.values() if isinstance(method, Click)]
    bank = source.bank_scores("train", max(sizes, default=BANK))
    roles = prompt_format_of(job).roles
    step = ChooseByWords(tuple(bank.outputs), job.reward.threshold, roles, job.evaluate.top_k, job.seed)
    identity = versioned(WORDS, [bank.key, roles, step.count, step.seed])
    split = job.evaluate.split
    return add_map(source.graph, f"on {split}", step, identity, source.data.shards(split), [bank])
