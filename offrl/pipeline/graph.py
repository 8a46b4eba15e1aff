"""A job's stages, each named by a fingerprint of everything that it depends on. It knows nothing of what they do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

from offrl.core.storage.folder import Folder
from offrl.core.storage.run_file import RunFile
from offrl.core.storage.stage import StageFolder, fingerprint
from offrl.pipeline.resources import ResourcePlan
from offrl.pipeline.revisions import Revisions
from offrl.pipeline.runner import Runner


@dataclass(frozen=True, eq=False)
class Stage(ABC):
    """Work whose result is stored, so that it is done once."""

    store: StageFolder
    needs: Sequence["Stage"]

    @property
    def title(self) -> str:
        return self.store.title

    @property
    def key(self) -> str:
        return self.store.key

    @property
    def identity(self) -> Hashable:
        """A value that is equal for stages that do the same work."""
        return self.key

    def finished(self) -> bool:
        return self.store.finished()

    def seconds(self) -> float:
        """Time spent working, without Ray's start-up."""
        return float(self.store.manifest()["seconds"])

    def outline(self) -> dict[str, Any]:
        """What `offrl status` needs to tell how far it is."""
        return {"title": self.title, "folder": self.store.folder.uri, "shard": None, "epochs": None}

    def role(self, resources: ResourcePlan) -> Hashable:
        """A value that is equal for stages of one class that can share processes."""
        return None

    def can_follow(self, earlier: Sequence["Stage"], resources: ResourcePlan) -> bool:
        """Whether the processes that run `earlier` can run this stage next."""
        return False

    @classmethod
    @abstractmethod
    def run(cls, stages: Sequence[Self], resources: ResourcePlan, runner: Runner) -> None:
        """Runs stages of one role together, since starting its processes is slow. It resumes after a crash."""


S = TypeVar("S", bound=Stage)


class Graph:
    """The stages of one job, in an order in which each follows all that it needs."""

    def __init__(self, out: str, reuse: Sequence[str], precision: str) -> None:
        self.revisions = Revisions([Folder.at(home) for home in (out, *reuse)])
        self._homes = self.revisions.homes
        self._precision = precision
        self._stages: dict[Hashable, Stage] = {}
        self._redone: dict[str, str] = {}
        for home in reversed(self._homes):
            self._redone |= RunFile.read(home).redone

    @property
    def stages(self) -> list[Stage]:
        return list(self._stages.values())

    def finished(self) -> bool:
        return all(stage.finished() for stage in self.stages)

    def add(self, title: str, name: str, identity: Any, build: Callable[[StageFolder], S]) -> S:
        """Adds a stage. `name` starts its folder's name, so must never change. Its result depends only on `identity`.

        A stage is taken from the first run folder that has it finished, and is otherwise made in ours.
        """
        key = f"{name}-{fingerprint(identity, self._precision)}"
        while key in self._redone:
            key = self._redone[key]
        options = [build(StageFolder(title, home / "stages" / key)) for home in self._homes]
        stage = next((option for option in options if option.finished()), options[0])
        return cast(S, self._stages.setdefault(stage.identity, stage))
