"""Dialogue state tracking in the main job: training the tracker, and running it over held-out dialogues."""

from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from typing import ClassVar

from offrl.core.config.labels import REAL_DIALOGUES, TRACKER
from offrl.core.config.parts import Tracker
from offrl.core.errors import UserError
from offrl.core.storage.stage import StageFolder
from offrl.data.public import schema_of
from offrl.data.shards import examples_of
from offrl.models.sources import anchored, model_identity
from offrl.pipeline.graph import Graph
from offrl.pipeline.job import Job
from offrl.pipeline.stages.ingest import Data
from offrl.pipeline.stages.map import MapStage, add_map
from offrl.pipeline.stages.step import Step, Transform, Worker
from offrl.pipeline.stages.train import TrainStage
from offrl.pipeline.stages.train_models import add_training
from offrl.pipeline.stages.train_spec import TrainSpec
from offrl.training.encoder_task import EncoderObjective
from offrl.training.tracker.asking import ASKING, Asking
from offrl.training.tracker.slots import Slot, read_slots, states_of


@dataclass(frozen=True)
class TrackerSpec:
    """How a tracker is asked for a state, and which of a dialogue's questions it trains on."""

    asking: Asking
    settings: Tracker
    seed: int

    def open(self, source: str) -> EncoderObjective:
        from offrl.training.tracker.task import TrackerObjective

        settings = self.settings
        return TrackerObjective(source, self.asking, settings.length, settings.rows, settings.empty, self.seed)


@dataclass(frozen=True)
class Track(Step):
    """The state after each customer turn."""

    name: ClassVar[str] = "track"
    model: StageFolder
    asking: Asking
    length: int
    keys: tuple[tuple[str, str], ...]
    """The ids and keys of the dialogues to track; none for all."""

    def open(self, worker: Worker) -> Transform:
        from offrl.training.tracker import tracker

        loaded = tracker.Tracker(worker.on_disk(self.model), self.asking, self.length)
        loaded.t5.to(worker.hardware.device, worker.hardware.dtype)
        return partial(loaded.track, keys=self.keys)


@dataclass(frozen=True)
class Tracking:
    """The tracker's stages. It reads the real dialogues, and the same with each model's replies for the agent's."""

    slots: tuple[Slot, ...]
    model: TrainStage
    tracked: dict[str, MapStage]


def _check_states(data: Data, split: str, slots: tuple[Slot, ...], dialogues: int | None) -> None:
    names = {slot.name for slot in slots}
    examples = islice(examples_of(data.splits[split].shards), dialogues)
    if not any(names & state.keys() for example in examples for state in states_of(example.dialogue).values()):
        raise UserError(f"tracker: no customer message of the {split} split has a `state` with the schema's slots.")


def track_states(graph: Graph, job: Job, settings: Tracker, data: Data, replies: dict[str, MapStage]) -> Tracking:
    split = job.evaluate.split
    slots = read_slots(settings.slots or schema_of(job.data))
    _check_states(data, "train", slots, None)
    _check_states(data, split, slots, settings.dialogues)
    asking = ASKING[settings.ask](slots)

    identity = [
        model_identity(graph.revisions.identity(settings.model)),
        settings.identity("model", "slots", "dialogues", "models"),
        list(map(asdict, slots)),
        job.seed,
        data.splits["train"].key,
        data.splits["dev"].key,
    ]
    task = TrackerSpec(asking, settings, job.seed)
    spec = TrainSpec(
        TRACKER, settings, job.seed, anchored(settings.model), task, data.shards("train"), data.shards("dev")
    )
    model = add_training(graph, TRACKER, spec, identity, [])

    first_few = islice(examples_of(data.splits[split].shards), settings.dialogues or 0)
    keys = tuple((example.dialogue.id, example.dialogue.key) for example in first_few)
    step = Track(model.store, asking, settings.length, keys)
    track = partial(add_map, graph, step=step, identity=[model.key, keys], needs=[model])
    tracked = {REAL_DIALOGUES: track("the real dialogues", over=data.shards(split))}
    for label in replies if settings.models is None else settings.models:
        tracked[label] = track(f"with {label}'s replies", over=replies[label])
    return Tracking(slots, model, tracked)
