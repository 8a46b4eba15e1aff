"""The kinds of stage: training a model, indexing the logs with it, and passing shards through a step."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from offrl.corpus.dialogue import Example
from offrl.corpus.shards import Shard, examples_of, write_candidates
from offrl.generation.decoding import Decoding, Engine
from offrl.models.devices import DeviceSpec
from offrl.pipeline.steps import Step, model_folder
from offrl.storage.folder import Folder
from offrl.storage.stage import MANIFEST, Stage

WRITTEN_TURNS = 1000
"""Turns that a model answers for its index, to draft from."""


@dataclass(frozen=True)
class TrainWork:
    stage: Stage
    kind: str
    settings: Any
    seed: int
    train: list[Shard]
    dev: list[Shard]
    start: "TrainWork | None" = None
    pretrained: str = ""
    """The model to start from when `start` is None."""
    collect: Decoding | None = None
    """How the actor loop draws new replies, for a method that runs in it."""
    task: dict[str, Any] = field(default_factory=dict)
    """For a selector or tracker, its task's arguments."""

    def finished(self) -> bool:
        return self.stage.finished()

    def model(self) -> Folder:
        return model_folder(self.stage)


@dataclass(frozen=True)
class IndexWork:
    """Builds the bank that a model's suggestions draw on, from the first `turns` agent turns."""

    stage: Stage
    model: Stage
    train: list[Shard]
    turns: int

    def finished(self) -> bool:
        return self.stage.finished()

    def _first(self, turns: int) -> list[Example]:
        found = []
        for example in (example for example in examples_of(self.train) if example.dialogue.agent_turns):
            found.append(example)
            if (turns := turns - len(example.dialogue.agent_turns)) <= 0:
                break
        return found

    def run(self, device: DeviceSpec) -> None:
        from offrl.generation.candidates import propose
        from offrl.generation.tree_decoder import TreeDecoder
        from offrl.models.card import Card
        from offrl.models.hardware import pack_weights
        from offrl.models.language_model import LanguageModel
        from offrl.suggestion.bank import build_bank

        dialogues, hardware = [e.dialogue for e in self._first(self.turns)], device.open()
        with model_folder(self.model).on_disk() as source, self.stage.folder.filling() as path:
            decoder, began = TreeDecoder(source, hardware), time.monotonic()
            written = propose(decoder, self._first(min(self.turns, WRITTEN_TURNS)), [Decoding()])
            writing = time.monotonic() - began
            del decoder  # or two copies of the model would be held
            model = LanguageModel.load(source, Card.read(source).markup, hardware)
            if not model.flat:
                pack_weights(model.lm.base_model)
            began = time.monotonic()
            build_bank(model, dialogues, [[c.tokens or () for (c,) in e.generated()] for e in written]).save(path)
            names = [each.name for each in path.glob("bank.*")]
        seconds, turns = writing + time.monotonic() - began, sum(len(d.agent_turns) for d in dialogues)
        self.stage.publish(names, seconds=seconds, writing_seconds=writing, turns=turns)


@dataclass(frozen=True)
class ShardWork:
    """The stage's fingerprint leaves the dialogues out, since each shard's name holds theirs."""

    stage: Stage
    step: Step
    inputs: list[Shard]
    after: "ShardWork | None" = None

    @property
    def outputs(self) -> list[Shard]:
        return [shard.only(self.stage.folder) for shard in self.inputs]

    def facts(self) -> dict[str, Any]:
        return self.stage.manifest() if self.stage.folder.has(MANIFEST) else {"files": {}}

    def missing(self) -> list[Shard]:
        """A shard is written whole or not at all, so one that no manifest lists yet still counts."""
        sizes, published = self.stage.folder.sizes(), self.facts()["files"]
        present = {name for name, size in sizes.items() if published.get(name, size) == size}
        return list({shard.name: shard for shard in self.inputs if shard.name not in present}.values())

    def finished(self) -> bool:
        return {shard.name for shard in self.inputs} <= self.facts()["files"].keys() and not self.missing()


@dataclass(frozen=True)
class Done:
    folder: Folder
    dialogues: int
    seconds: float
    approximate: bool


class ShardWorker:
    """Keeps its last step's model loaded."""

    def __init__(self, device: DeviceSpec, engine: Engine) -> None:
        self._hardware, self._engine = device.open(), engine
        self._stack = ExitStack()
        self._tool: Any = None
        self._opened: Any = None

    def __call__(self, tasks: list[tuple[Step, Shard, Folder]]) -> list[Done]:
        return [self._one(*task) for task in tasks]

    def _one(self, step: Step, shard: Shard, folder: Folder) -> Done:
        tool = type(step), step.tool
        if tool != self._tool:
            self._tool = self._opened = None
            self._stack.close()
            self._opened, self._tool = step.open(self._hardware, self._engine, self._stack), tool
        began = time.monotonic()
        examples = step.apply(self._opened, shard.read())
        write_candidates(folder, shard.name, examples)
        approximate = any(candidate.approximate for example in examples for candidate in example.candidates)
        return Done(folder, shard.size, time.monotonic() - began, approximate)
