"""Preparing a model for serving: an index of the logs, and scored suggestions to calibrate its confidences on."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from offrl.core.storage.stage import StageFolder
from offrl.core.versions import versioned
from offrl.data.dialogue import Example
from offrl.data.shards import Shard, examples_of
from offrl.data.text.words import ENGLISH
from offrl.models.decoding.candidates import propose
from offrl.models.decoding.interface import SamplingParams
from offrl.models.devices import DeviceSpec
from offrl.models.metadata import ModelMetadata
from offrl.pipeline.graph import Stage
from offrl.pipeline.stages.call import CallStage
from offrl.pipeline.stages.candidates import CandidateSource
from offrl.pipeline.stages.map import MapStage, add_map
from offrl.pipeline.stages.privacy import check_for_leaks
from offrl.pipeline.stages.step import Step, Transform, Worker, model_folder
from offrl.suggest.guard_file import read_guard

WRITTEN_TURNS = 1000
"""Turns that a model answers for its index, to draft from."""


@dataclass(frozen=True)
class IndexSpec:
    """Builds the bank that a model's suggestions draw on, from the first `turns` agent turns."""

    model: StageFolder
    train: list[Shard]
    turns: int

    def _first(self, turns: int) -> list[Example]:
        found = []
        for example in examples_of(self.train):
            if example.dialogue.agent_turns:
                found.append(example)
                turns -= len(example.dialogue.agent_turns)
            if turns <= 0:
                break
        return found

    def build(self, store: StageFolder, device: DeviceSpec) -> None:
        from offrl.models.decoding.tree_decoder import TreeDecoder
        from offrl.models.language_model import LanguageModel
        from offrl.models.packed_weights import pack_weights
        from offrl.suggest.index import build_index

        dialogues = [example.dialogue for example in self._first(self.turns)]
        hardware = device.open()
        with model_folder(self.model).on_disk() as source, store.folder.filling() as path:
            decoder = TreeDecoder(source, hardware)
            began = time.monotonic()
            written = propose(decoder, self._first(min(self.turns, WRITTEN_TURNS)), [SamplingParams()])
            writing_seconds = time.monotonic() - began
            del decoder  # or two copies of the model would be held
            model = LanguageModel.load(source, ModelMetadata.read(source).prompt_format, hardware)
            if not model.flat:
                pack_weights(model.lm.base_model)
            began = time.monotonic()
            build_index(model, dialogues, [[c.tokens or () for (c,) in e.generated()] for e in written]).save(path)
            names = [each.name for each in path.glob("bank.*")]
        seconds = writing_seconds + time.monotonic() - began
        turns = sum(len(dialogue.agent_turns) for dialogue in dialogues)
        store.publish(names, seconds=seconds, writing_seconds=writing_seconds, turns=turns)


@dataclass(frozen=True)
class Propose(Step):
    """The pool that `suggest` would choose from."""

    name: ClassVar[str] = "propose"
    model: StageFolder
    bank: StageFolder
    guard: StageFolder
    count: int = 3
    wide: bool = False
    """For calibrating, since a confidence must also suit forks, and the last replies of a long list."""

    def open(self, worker: Worker) -> Transform:
        from offrl.suggest.index import ReplyIndex
        from offrl.suggest.pipeline import SuggestionPipeline

        model = worker.on_disk(self.model)
        index = ReplyIndex.load(worker.on_disk(self.bank.folder))
        pipeline = SuggestionPipeline(model, index, read_guard(self.guard.folder), worker.hardware)
        return partial(pipeline.for_every_turn, count=self.count, wide=self.wide)


@dataclass(frozen=True)
class Suggestions:
    """The stages that prepare one model for serving."""

    bank: CallStage
    leaks: CallStage
    calibration: MapStage
    held_out: MapStage | None


def index_of(source: CandidateSource, label: str, model: Stage) -> CallStage:
    data = source.data
    turns = source.job.suggest.turns
    spec = IndexSpec(model.store, data.shards("train"), turns)
    train = data.splits["train"]
    identity = [versioned("index", model.key), train.key, train.customers, turns]
    if data.language != ENGLISH:  # it decides how replies are split into words
        identity.append(data.language)
    return source.graph.add(f"index {label}", "index", identity, partial(CallStage, needs=[model], work=spec.build))


def served_pools(
    source: CandidateSource, model: Stage, index: Stage, title: str, shards: list[Shard], **options: Any
) -> MapStage:
    """Adds a stage that gives each turn the replies that a server would choose from. `options` are `Propose`'s."""
    guard = source.guard
    step = Propose(model.store, index.store, guard.store, **options)
    return add_map(source.graph, title, step, [index.key, guard.key, step.count, step.wide], shards, [index, guard])


def prepare_suggestions(source: CandidateSource, label: str, model: Stage) -> Suggestions:
    job = source.job
    data = source.data
    bank = index_of(source, label, model)
    leaks = check_for_leaks(source.graph, data, label, model, bank, source.guard)

    def scored_pools(title: str, shards: list[Shard], wide: bool) -> MapStage:
        return source.scoring.with_bertscore(title, served_pools(source, model, bank, title, shards, wide=wide))

    calibration_shards = -(-job.suggest.calibrate // job.data.shard_size)
    calibration = scored_pools(f"{label}'s suggestions on dev", data.shards("dev")[:calibration_shards], wide=True)
    split = job.evaluate.split
    if not job.suggest.evaluate:
        return Suggestions(bank, leaks, calibration, None)
    return Suggestions(
        bank, leaks, calibration, scored_pools(f"{label}'s served lists on {split}", data.shards(split), False)
    )
