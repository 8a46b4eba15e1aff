"""The stages that replay held-out replies key by key."""

from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import ClassVar

from offrl.core.config.labels import NGRAM
from offrl.core.storage.stage import StageFolder
from offrl.core.versions import versioned
from offrl.data.guard_learning import learn_guard
from offrl.data.shards import Shard, examples_of
from offrl.pipeline.graph import Graph
from offrl.pipeline.stages.ingest import Data
from offrl.pipeline.stages.map import MapStage, add_map
from offrl.pipeline.stages.step import Step, Transform, Worker
from offrl.pipeline.stages.train import TrainStage
from offrl.suggest.request import READING, SURE

_GUARD_DIALOGUES = 2000


@dataclass(frozen=True)
class ReplayTyping(Step):
    """The keys that a model's completions save, or without one those of n-grams."""

    name: ClassVar[str] = "typing"
    model: StageFolder | None
    train: tuple[Shard, ...]

    def open(self, worker: Worker) -> Transform:
        from offrl.evaluation.metrics.keystrokes import NgramCompleter, replay_typing
        from offrl.suggest.pipeline import SuggestionPipeline

        if self.model is None:
            return NgramCompleter(examples_of(self.train))
        path = worker.on_disk(self.model)
        guard = learn_guard(each.dialogue for each in islice(examples_of(self.train), _GUARD_DIALOGUES))
        return partial(replay_typing, SuggestionPipeline(path, None, guard, worker.hardware))


def replay_keys(graph: Graph, data: Data, split: str, models: dict[str, TrainStage]) -> dict[str, MapStage]:
    def add(label: str, needs: list[TrainStage]) -> MapStage:
        step = ReplayTyping(needs[0].store if needs else None, tuple(data.shards("train")))
        identity = versioned("typing", [[model.key for model in needs], data.splits["train"].key, SURE, READING])
        return add_map(graph, f"with {label} on {split}", step, identity, data.shards(split), needs)

    return {label: add(label, [model]) for label, model in models.items()} | ({NGRAM: add(NGRAM, [])} if models else {})
