"""Dialogue state tracking in the main job: its stages, and its results."""

from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from offrl.config.job import BASE
from offrl.config.parts import Tracker
from offrl.corpus.public import schema_of
from offrl.corpus.shards import examples_of
from offrl.corpus.storing import Split
from offrl.errors import UserError
from offrl.models.sources import anchored, model_identity
from offrl.pipeline.stages import Stages
from offrl.pipeline.steps import Track
from offrl.pipeline.work import ShardWork, TrainWork
from offrl.tracking.asking import ASKING, Asking
from offrl.tracking.slots import joint_goal, read_slots, states_of

TRACKER, _GOLD, _EMPTY = "tracker", "gold", "empty"


@dataclass(frozen=True)
class Tracking:
    settings: Tracker
    asking: Asking
    model: TrainWork
    tracked: dict[str, ShardWork] = field(default_factory=dict)

    def follow(self, stages: Stages, held_out: Split, replies: dict[str, ShardWork]) -> None:
        """Tracks the real dialogues, and the same with each model's replies in place of the agent's."""
        count, labels = self.settings.dialogues, self.settings.models
        keys = tuple((e.dialogue.id, e.dialogue.key) for e in islice(examples_of(held_out.shards), count or 0))
        step, identity = Track(self.model.stage, self.asking, self.settings.length, keys), [self.model.stage.key, keys]
        self.tracked[_GOLD] = stages.shards("the real dialogues", step, identity, stages.stored(held_out))
        for label in replies if labels is None else labels:
            self.tracked[label] = stages.shards(f"with {label}'s replies", step, identity, replies[label])

    def results(self, resamples: int, seed: int) -> dict[str, Any]:
        from offrl.evaluation.statistics import Bootstrap

        examples = {label: list(examples_of(work.outputs)) for label, work in self.tracked.items()}
        turns = [(n, states_of(e.dialogue)[c.turn]) for n, e in enumerate(examples[_GOLD]) for c in e.candidates]
        rows = {label: [c.measures for e in each for c in e.candidates] for label, each in examples.items()}
        rows[_EMPTY] = [joint_goal({}, gold, self.asking.slots) for _, gold in turns]
        columns = {
            label: {key: np.array([row[key] for row in each]) for key in each[0]} for label, each in rows.items()
        }
        bootstrap = Bootstrap([number for number, _ in turns], resamples, seed)

        def against(reference: str) -> dict[str, Any]:
            others = (label for label in columns if label != reference and reference in columns)
            return {label: bootstrap.differences(columns[label], columns[reference]) for label in others}

        intervals = {label: bootstrap.intervals(each) for label, each in columns.items()}
        counts = {"turns": len(turns), "dialogues": bootstrap.dialogues}
        return counts | {"methods": intervals, "differences": against(_EMPTY), "differences_from_tf": against(BASE)}


def add_tracker(stages: Stages, settings: Tracker) -> Tracking:
    job = stages.job
    slots = read_slots(settings.slots or schema_of(job.data))
    names = {slot.name for slot in slots}
    for name in ("train", job.evaluate.split):
        examples = islice(examples_of(stages.splits[name].shards), None if name == "train" else settings.dialogues)
        if not any(names & state.keys() for e in examples for state in states_of(e.dialogue).values()):
            raise UserError(f"tracker: no customer message of the {name} split has a `state` with the schema's slots.")
    train, dev = (stages.splits[name] for name in ("train", "dev"))
    own = settings.identity("model", "slots", "dialogues", "models")
    identity = [model_identity(settings.model), own, list(map(asdict, slots)), job.seed, train.key, dev.key]
    asking = ASKING[settings.ask](slots)
    task = {
        "asking": asking,
        "length": settings.length,
        "rows": settings.rows,
        "empty": settings.empty,
        "seed": job.seed,
    }
    parts = (TRACKER, settings, job.seed, stages.stored(train), stages.stored(dev), None, anchored(settings.model))
    stages.sources["tracker.model"] = settings.model
    model = stages.add(f"train {TRACKER}", TRACKER, identity, lambda stage: TrainWork(stage, *parts, task=task))
    return Tracking(settings, asking, model)
