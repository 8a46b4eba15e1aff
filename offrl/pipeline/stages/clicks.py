"""The held-out replies of models that predict clicks, and of their baseline."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, ClassVar

from offrl.config import methods as config
from offrl.config.job import WORDS
from offrl.corpus.shards import Shard
from offrl.generation.interface import EngineConfig, top_k
from offrl.pipeline.settings import prompt_format_of
from offrl.pipeline.stages.candidates import CandidateSource
from offrl.pipeline.stages.generate import generate
from offrl.pipeline.stages.map import MapStage, add_map
from offrl.pipeline.stages.step import Step, Transform, model_folder
from offrl.pipeline.stages.train import TrainStage
from offrl.storage.stage import StageFolder
from offrl.versions import versioned

if TYPE_CHECKING:
    from offrl.models.hardware import Hardware


@dataclass(frozen=True)
class Choose(Step):
    """A click model's lists, from its bank and its greedy replies."""

    name: ClassVar[str] = "choose"
    model: StageFolder
    count: int

    def open(self, hardware: "Hardware", engine: EngineConfig, stack: ExitStack) -> Transform:
        from offrl.suggestion.by_clicks import ClickRanker

        ranker = ClickRanker(stack.enter_context(model_folder(self.model).on_disk()), hardware)
        return partial(ranker.choose, count=self.count)


@dataclass(frozen=True)
class ChooseByWords(Step):
    """The lists of the word baseline, which each worker trains for itself."""

    name: ClassVar[str] = "words"
    bank: tuple[Shard, ...]
    threshold: float
    roles: tuple[str, ...]
    count: int
    seed: int

    def open(self, hardware: "Hardware", engine: EngineConfig, stack: ExitStack) -> Transform:
        from offrl.clicks.words import WordClicks

        # Trained with the first shard, so that it counts in the stage's time.
        model = cache(lambda: WordClicks(self.bank, self.threshold, self.roles, self.count, self.seed))
        return lambda examples: model()(examples)


def held_out_replies(source: CandidateSource, label: str, model: TrainStage) -> MapStage:
    """Of any model: its greedy reply and beams, or the list that its click head chooses."""
    job = source.job
    title = f"{label} on {job.evaluate.split}"
    shards = source.data.shards(job.evaluate.split)
    count = job.evaluate.top_k
    if not isinstance(model.spec.settings, config.Click):
        return generate(source.graph, title, model, top_k(count), shards, job.compute.engine)
    greedy = generate(source.graph, title, model, top_k(1), shards, job.compute.engine)
    return add_map(source.graph, title, Choose(model.store, count), [count], greedy)


def word_replies(source: CandidateSource) -> MapStage:
    job = source.job
    sizes = [method.bank for method in job.methods.values() if isinstance(method, config.Click)]
    bank = source.bank_scores("train", max(sizes, default=config.BANK))
    roles = prompt_format_of(job).roles
    step = ChooseByWords(tuple(bank.outputs), job.reward.threshold, roles, job.evaluate.top_k, job.seed)
    identity = versioned(WORDS, [bank.key, roles, step.count, step.seed])
    split = job.evaluate.split
    return add_map(source.graph, f"on {split}", step, identity, source.data.shards(split), [bank])
