"""Stages that pass each shard through a step, on a pool of actors."""

import logging
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

from offrl.corpus.dialogue import Example
from offrl.corpus.shards import Shard, write_candidates
from offrl.distributed.resources import ResourcePlan
from offrl.distributed.runner import Runner
from offrl.generation.interface import EngineConfig, SamplingParams
from offrl.models.devices import DeviceSpec
from offrl.models.metadata import ModelMetadata
from offrl.pipeline.graph import Graph, Stage
from offrl.progress import Progress
from offrl.storage.folder import Folder
from offrl.storage.stage import MANIFEST, StageFolder

if TYPE_CHECKING:
    from offrl.models.hardware import Hardware

log = logging.getLogger(__name__)
Transform = Callable[[list[Example]], list[Example]]


def model_folder(model: StageFolder | Folder) -> Folder:
    return model if isinstance(model, Folder) else model.folder / model.manifest()["model"]


class Step(ABC):
    """What to do to a shard. It is only a description: a worker opens it, and so loads its model."""

    name: ClassVar[str]
    """Starts the names of its stages' folders, and so must never change."""
    reuses_texts: ClassVar[bool] = False
    """It caches by text, so the stages of one shard should go to one worker."""

    @property
    def tool(self) -> Any:
        """Equal for steps that can share what `open` returns."""
        return self

    def engine_samplings(self) -> Sequence[SamplingParams]:
        """What it asks of an inference engine."""
        return ()

    def changes_nothing(self, any_approximate: bool) -> bool:
        """Given whether any of its input's scores came from bf16."""
        return False

    @abstractmethod
    def open(self, hardware: "Hardware", engine: EngineConfig, stack: ExitStack) -> Any: ...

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
    dialogues: int
    seconds: float
    approximate: bool


class ShardWorker:
    """Applies steps to shards, and keeps the last step's model loaded."""

    def __init__(self, device: DeviceSpec, engine: EngineConfig, steps: Sequence[Step] = ()) -> None:
        self._hardware = device.open()
        self._engine = engine
        self._steps = steps
        self._stack = ExitStack()
        self._tool: Any = None
        self._opened: Any = None

    def __call__(self, tasks: list[ShardTask]) -> list[ShardResult]:
        return [self.process(self._steps[task.step], task.shard, task.folder) for task in tasks]

    def process(self, step: Step, shard: Shard, folder: Folder) -> ShardResult:
        tool = step.name, step.tool
        if tool != self._tool:
            self._tool = self._opened = None  # or two models would be held at once
            self._stack.close()
            self._opened = step.open(self._hardware, self._engine, self._stack)
            self._tool = tool
        began = time.monotonic()
        examples = step.apply(self._opened, shard.read())
        write_candidates(folder, shard.name, examples)
        approximate = any(candidate.approximate for example in examples for candidate in example.candidates)
        return ShardResult(folder, shard.size, time.monotonic() - began, approximate)


@dataclass(frozen=True)
class MapManifest:
    """What a map stage's folder holds so far, from this job and from others."""

    files: dict[str, int]
    seconds: float = 0.0
    timed_dialogues: int = 0
    approximate: bool = False


@dataclass(frozen=True, eq=False)
class MapStage(Stage):
    """A step over some shards. Its fingerprint leaves the dialogues out, since each shard's name holds theirs."""

    step: Step
    inputs: list[Shard]
    source: "MapStage | None"
    """The stage that wrote the candidates of `inputs`."""

    @property
    def identity(self) -> Hashable:
        return self.key, *(shard.name for shard in self.inputs)

    @property
    def outputs(self) -> list[Shard]:
        return [shard.only(self.store.folder) for shard in self.inputs]

    def manifest(self) -> MapManifest:
        if not self.store.folder.has(MANIFEST):
            return MapManifest({})
        saved = self.store.manifest()
        return MapManifest(saved["files"], saved["seconds"], saved["timed_dialogues"], saved["approximate"])

    def missing(self) -> list[Shard]:
        """A shard is written whole or not at all, so one that no manifest lists yet still counts."""
        present = self.store.folder.sizes().keys() - set(self.store.damaged())
        return list({shard.name: shard for shard in self.inputs if shard.name not in present}.values())

    def finished(self) -> bool:
        return {shard.name for shard in self.inputs} <= self.manifest().files.keys() and not self.missing()

    def seconds(self) -> float:
        """The folder may hold more shards than this job uses."""
        manifest = self.manifest()
        return manifest.seconds * sum(shard.size for shard in self.inputs) / max(1, manifest.timed_dialogues)

    def role(self, resources: ResourcePlan) -> Hashable:
        """Whether it runs vLLM, which then goes from model to model in one pool of actors."""
        samplings = self.step.engine_samplings()
        return bool(samplings) and resources.engine_of(resources.generating, samplings).kind.reserves_memory

    @classmethod
    def run(cls, stages: Sequence[Self], resources: ResourcePlan, runner: Runner) -> None:
        if not stages[0].role(resources):
            return cls._run_in_one_pool(stages, resources, runner)
        models = {stage: ModelMetadata.read(model_folder(stage.step.tool)) for stage in stages}
        # Reward tokens first, since an engine's vocabulary cannot grow. A critic needs the memory that vLLM would hold.
        ordered = sorted(stages, key=lambda stage: -models[stage].prompt_format.bins)
        for is_guided in (False, True):
            cls._run_in_one_pool([each for each in ordered if models[each].is_guided == is_guided], resources, runner)
        return None

    @classmethod
    def _run_in_one_pool(cls, stages: Sequence[Self], resources: ResourcePlan, runner: Runner) -> None:
        items = _work_items(stages)
        results = _process(stages, items, resources, runner) if items else []
        for folder, stage in {stage.store.folder: stage for stage in stages}.items():
            stage._publish([result for result in results if result.folder == folder], resources.pool.workers)

    def _publish(self, results: list[ShardResult], workers: int) -> None:
        before = self.manifest()
        folder = self.store.folder
        names = [name for name in folder.sizes() if name.endswith(".parquet")]
        approximate = before.approximate or any(result.approximate for result in results)
        if not approximate and len(names) - len(before.files) > len(results):
            # Shards left by a run that was stopped have sent no result, so they are asked directly.
            approximate = any(True in folder.read_table(name, ["approximate"])[0].to_pylist() for name in names)
        self.store.publish(
            names,
            seconds=before.seconds + sum(result.seconds for result in results) / workers,
            timed_dialogues=before.timed_dialogues + sum(result.dialogues for result in results),
            approximate=approximate,
        )


def _work_items(stages: Sequence[MapStage]) -> list[list[ShardTask]]:
    """What is missing, in lists that each go to one worker. Those that share a model are neighbours."""
    tasks: dict[Any, dict[Hashable, dict[Folder, ShardTask]]] = defaultdict(lambda: defaultdict(dict))
    for index, stage in enumerate(stages):
        step = stage.step
        folder = stage.store.folder
        damaged = stage.store.damaged()
        if damaged:
            log.warning("%s: damaged shards are made again", stage.title)
            stage.store.withdraw(damaged)
        missing = stage.missing()
        if stage.source and step.changes_nothing(stage.source.manifest().approximate):
            stage.source.store.folder.copy_to(folder, [shard.name for shard in missing])
            continue
        of_model = tasks[step.name, step.tool if step.reuses_texts else folder]
        for shard in missing:
            of_model[shard.name][folder] = ShardTask(index, shard, folder)
    return [list(item.values()) for of_model in tasks.values() for item in of_model.values()]


def _process(
    stages: Sequence[MapStage], items: list[list[ShardTask]], resources: ResourcePlan, runner: Runner
) -> list[ShardResult]:
    steps = [stage.step for stage in stages]
    samplings = [sampling for step in steps for sampling in step.engine_samplings()]
    role = resources.generating if samplings else resources.pool
    engine = resources.engine_of(role, samplings)
    if samplings:
        log.info("Generating with %s", engine.kind.label)
    title = " and ".join(dict.fromkeys(steps[item[0].step].name for item in items))
    total = sum(task.shard.size for item in items for task in item)
    Progress(title, 0, total, "dialogues").report()
    results: list[ShardResult] = []
    done = 0
    for found in runner.pipe([(role, partial(ShardWorker, resources.device, engine, steps))], items):
        results += found
        done += sum(result.dialogues for result in found)
        Progress(title, done, total, "dialogues", done, {"dialogues": done}).report()
    return results


def add_map(
    graph: Graph, title: str, step: Step, identity: list[Any], over: list[Shard] | MapStage, needs: Sequence[Stage] = ()
) -> MapStage:
    """A stage that applies `step` to stored dialogues, or to another stage's output."""
    if isinstance(over, MapStage):
        build = partial(MapStage, needs=[over, *needs], step=step, inputs=over.outputs, source=over)
        return graph.add(f"{step.name} {title}", step.name, [over.key, *identity], build)
    build = partial(MapStage, needs=needs, step=step, inputs=over, source=None)
    return graph.add(f"{step.name} {title}", step.name, identity, build)
