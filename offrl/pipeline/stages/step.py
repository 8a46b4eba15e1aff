"""What is done to a shard, and the worker that does it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any, ClassVar

from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import StageFolder
from offrl.data.dialogue import Example
from offrl.data.shards import Shard, write_candidates
from offrl.models.decoding.interface import EngineConfig, SamplingParams
from offrl.models.devices import DeviceSpec
from offrl.models.hardware import Hardware

_INPUT_SECONDS = 60.0
Transform = Callable[[list[Example]], list[Example]]


def model_folder(model: StageFolder | Folder) -> Folder:
    return model if isinstance(model, Folder) else model.folder / model.manifest()["model"]


@dataclass(frozen=True)
class Worker:
    """What a step is opened with. `stack` is closed when the worker goes on to another model."""

    hardware: Hardware
    engine: EngineConfig
    stack: ExitStack = field(default_factory=ExitStack)

    def on_disk(self, model: StageFolder | Folder) -> Path:
        return self.stack.enter_context(model_folder(model).on_disk())


class Step(ABC):
    """What to do to a shard. It is only a description: a worker opens it, and so loads its model."""

    name: ClassVar[str]
    """Starts the names of its stages' folders, and so must never change."""
    verb: ClassVar[str] = ""
    """What the terminal calls it, if not by its name."""
    reuses_texts: ClassVar[bool] = False
    """It caches by text, so the stages of one shard should go to one worker."""
    is_remote: ClassVar[bool] = False
    """It calls a server. One process beside the driver does that, so its limits and its cache hold for the job."""

    @property
    def title(self) -> str:
        return self.verb or self.name

    @property
    def tool(self) -> Any:
        """A value that is equal for steps that can share what `open` returns."""
        return self

    def engine_samplings(self) -> Sequence[SamplingParams]:
        """The decodings that it asks of an inference engine."""
        return ()

    def changes_nothing(self, any_approximate: bool) -> bool:
        """Whether its output would equal its input, given whether any score there came from bf16."""
        return False

    @abstractmethod
    def open(self, worker: Worker) -> Any: ...

    def apply(self, opened: Any, examples: list[Example]) -> list[Example]:
        result: list[Example] = opened(examples)
        return result


@dataclass(frozen=True)
class ShardTask:
    """One shard of one stage. A step may list a whole split, so workers get the steps once, and this its index."""

    step: int
    shard: Shard
    folder: Folder


@dataclass(frozen=True)
class ShardResult:
    """What a worker says of a shard that it has written."""

    folder: Folder
    name: str
    dialogues: int
    seconds: float
    approximate: bool


class ShardWorker:
    """Applies steps to shards, and keeps the last step's model loaded."""

    def __init__(self, device: DeviceSpec, engine: EngineConfig, steps: Sequence[Step] = ()) -> None:
        self._worker = Worker(device.open(), engine)
        self._steps = steps
        self._tool: Any = None
        self._opened: Any = None
        self._given_up: set[str] = set()

    def __call__(self, tasks: list[ShardTask]) -> list[ShardResult]:
        """Runs the tasks, skipping any whose input another worker has still not written."""
        results = []
        for (step, folder), own in groupby(tasks, lambda task: (task.step, task.folder)):
            deadline = time.monotonic() + _INPUT_SECONDS
            ready = [task.shard for task in own if self._has_input(task.shard, deadline)]
            results += self.process(self._steps[step], ready, folder)
        return results

    def _has_input(self, shard: Shard, deadline: float) -> bool:
        """Waits briefly for a shard's input. A long wait could hold the room that a lost worker needs to restart."""
        while not all(folder.has(shard.name) for folder in shard.candidates):
            if shard.name in self._given_up or time.monotonic() >= deadline:
                self._given_up.add(shard.name)
                return False
            time.sleep(0.1)
        return True

    def process(self, step: Step, shards: Sequence[Shard], folder: Folder) -> list[ShardResult]:
        """Applies the step to all the shards' dialogues at once, and writes each shard."""
        if not shards:
            return []
        tool = step.name, step.tool
        if tool != self._tool:
            self._tool = self._opened = None  # or two models would be held at once
            self._worker.stack.close()
            self._opened = step.open(self._worker)
            self._tool = tool
        began = time.monotonic()
        read = [shard.read() for shard in shards]
        answered = iter(step.apply(self._opened, [example for examples in read for example in examples]))
        results = []
        for shard, given in zip(shards, read, strict=True):
            examples = list(islice(answered, len(given)))
            write_candidates(folder, shard.name, examples)
            approximate = any(candidate.approximate for example in examples for candidate in example.candidates)
            results.append(ShardResult(folder, shard.name, shard.size, time.monotonic() - began, approximate))
            began = time.monotonic()
        return results
