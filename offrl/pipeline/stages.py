"""A job's stages, each named by a fingerprint of everything that it depends on."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from offrl.config.job import Job, Selection
from offrl.corpus.shards import Shard
from offrl.corpus.storing import Split
from offrl.pipeline.steps import Step
from offrl.pipeline.work import IndexWork, ShardWork, TrainWork
from offrl.storage.folder import Folder
from offrl.storage.stage import Stage, fingerprint

Work = TrainWork | IndexWork | ShardWork
W = TypeVar("W", TrainWork, IndexWork, ShardWork)


def identity_of(work: Work) -> tuple[str, ...]:
    """A data stage's key leaves its dialogues out."""
    return work.stage.key, *(shard.name for shard in (work.inputs if isinstance(work, ShardWork) else ()))


@dataclass
class Stages:
    job: Job | Selection
    splits: dict[str, Split]
    phases: list[list[Work]] = field(default_factory=lambda: [[]])
    """Within a phase, training may need the data stages, and nothing needs what is trained."""
    samples: dict[str, Split] = field(default_factory=dict)
    """The train and dev dialogues that get candidates."""
    models: dict[str, TrainWork] = field(default_factory=dict)
    evaluated: dict[str, ShardWork] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    """The pretrained models that it needs, by the key that names each."""

    @property
    def works(self) -> list[Work]:
        return [work for phase in self.phases for work in phase]

    def finished(self) -> bool:
        return all(work.finished() for work in self.works)

    def stored(self, split: Split) -> list[Shard]:
        return [replace(shard, dialogues=Folder.at(self.job.out) / "dialogues") for shard in split.shards]

    def add(self, title: str, name: str, identity: list[Any], build: Callable[[Stage], W]) -> W:
        """A stage is taken from the first run folder that has it finished, and is otherwise made in ours."""
        key = f"{name}-{fingerprint(identity, self.job.compute.precision)}"
        options = [build(Stage(title, Folder.at(home) / "stages" / key)) for home in (self.job.out, *self.job.reuse)]
        work = next((option for option in options if option.finished()), options[0])
        if identity_of(work) not in map(identity_of, self.works):
            self.phases[-1].append(work)
        return work

    def shards(self, title: str, step: Step, identity: list[Any], source: list[Shard] | ShardWork) -> ShardWork:
        name = type(step).__name__.lower()
        if isinstance(source, list):
            return self.add(f"{name} {title}", name, identity, lambda stage: ShardWork(stage, step, source))
        identity = [source.stage.key, *identity]
        return self.add(f"{name} {title}", name, identity, lambda stage: ShardWork(stage, step, source.outputs, source))
