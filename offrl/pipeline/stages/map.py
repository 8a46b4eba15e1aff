"""Stages that pass each shard through a step, on a pool of actors."""

import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, Self, cast

from offrl.core.batching import batches
from offrl.core.errors import UserError
from offrl.core.progress import Progress
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import MANIFEST
from offrl.data.shards import Shard
from offrl.pipeline.graph import Graph, Stage
from offrl.pipeline.resources import CALLER, ResourcePlan, Role
from offrl.pipeline.runner import Runner
from offrl.pipeline.stages.generate import Generate
from offrl.pipeline.stages.step import ShardResult, ShardTask, ShardWorker, Step

log = logging.getLogger(__name__)

_GPU_DIALOGUES = 512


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
        """The input shards with no output yet. Files are written atomically, so an unlisted one counts as done."""
        present = self.store.folder.sizes().keys() - set(self.store.damaged())
        return list({shard.name: shard for shard in self.inputs if shard.name not in present}.values())

    def finished(self) -> bool:
        return {shard.name for shard in self.inputs} <= self.manifest().files.keys() and not self.missing()

    def seconds(self) -> float:
        """This job's share of the stage's time, since the folder may hold more shards."""
        manifest = self.manifest()
        return manifest.seconds * sum(shard.size for shard in self.inputs) / max(1, manifest.timed_dialogues)

    def outline(self) -> dict[str, Any]:
        return super().outline() | {"shard": self.inputs[-1].name if self.inputs else None}

    def role(self, resources: ResourcePlan) -> Hashable:
        """Whether it runs vLLM, which goes from model to model in one pool of actors, or calls a server."""
        if self.step.is_remote:
            return CALLER
        samplings = self.step.engine_samplings()
        return bool(samplings) and resources.engine_of(resources.generating, samplings).kind.reserves_memory

    def can_follow(self, earlier: Sequence[Stage], resources: ResourcePlan) -> bool:
        """Whether it can join the pool of `earlier`, needing only each shard of its source as it is written."""
        maps = all(isinstance(stage, MapStage) and not stage.role(resources) for stage in [*earlier, self])
        return maps and all(need is self.source or need not in earlier for need in self.needs)

    @classmethod
    def run(cls, stages: Sequence[Self], resources: ResourcePlan, runner: Runner) -> None:
        if stages[0].role(resources) is not True:
            _run_in_one_pool(stages, resources, runner)
            return
        models = {stage: cast(Generate, stage.step).model_metadata() for stage in stages}
        # Reward tokens first, since an engine's vocabulary cannot grow. A critic needs the memory that vLLM would hold.
        ordered = sorted(stages, key=lambda stage: -models[stage].prompt_format.bins)
        for is_guided in sorted({model.is_guided for model in models.values()}):
            _run_in_one_pool([each for each in ordered if models[each].is_guided == is_guided], resources, runner)

    def publish(self, results: list[ShardResult], workers: int) -> None:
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


@dataclass
class _Wave:
    """Stages of one pool that need nothing of each other, with their missing shards."""

    stages: list[MapStage]
    items: list[list[ShardTask]]
    """Each list goes to one worker. Those that share a model are neighbours."""
    title: str
    results: list[ShardResult] = field(default_factory=list)
    _done: int = 0

    def add(self, result: ShardResult) -> None:
        self.results.append(result)
        self._done += result.dialogues

    @property
    def is_done(self) -> bool:
        return self._done >= self._dialogues

    @cached_property
    def _dialogues(self) -> int:
        return sum(task.shard.size for item in self.items for task in item)

    def report(self) -> None:
        done = self._done
        Progress(self.title, done, self._dialogues, "dialogues", done, {"dialogues": done}).report()

    def publish(self, workers: int) -> None:
        for folder, stage in {stage.store.folder: stage for stage in self.stages}.items():
            stage.publish([result for result in self.results if result.folder == folder], workers)


def _bundled(items: list[list[ShardTask]], role: Role) -> list[list[ShardTask]]:
    """Bundles shards so that a GPU's batch stays full, while leaving a bundle for every worker."""
    if not role.gpus or not items:
        return items
    most = max(1, _GPU_DIALOGUES // items[0][0].shard.size)
    rounds = math.ceil(len(items) / (role.workers * most))
    size = math.ceil(len(items) / (role.workers * rounds))
    return [list(chain.from_iterable(bundle)) for bundle in batches(items, size)]


def _wave_of(own: list[MapStage], stages: Sequence[MapStage], taken: set[tuple[Folder, str]], role: Role) -> _Wave:
    """Plans the tasks of `own`, among the pool's `stages`. `taken` collects shards, as stages may share a folder."""
    tasks: dict[Any, dict[Hashable, dict[Folder, ShardTask]]] = defaultdict(lambda: defaultdict(dict))
    for stage in own:
        step = stage.step
        folder = stage.store.folder
        damaged = stage.store.damaged()
        if damaged:
            log.warning("%s: damaged shards are made again", stage.title)
            stage.store.withdraw(damaged)
        missing = [shard for shard in stage.missing() if (folder, shard.name) not in taken]
        taken |= {(folder, shard.name) for shard in missing}
        source = stage.source
        if source and source not in stages and step.changes_nothing(source.manifest().approximate):
            source.store.folder.copy_to(folder, [shard.name for shard in missing])
            continue
        of_model = tasks[step.name, step.tool if step.reuses_texts else folder]
        for shard in missing:
            of_model[shard.name][folder] = ShardTask(stages.index(stage), shard, folder)
    items = [item for own in tasks.values() for item in _bundled([list(each.values()) for each in own.values()], role)]
    return _Wave(own, items, " and ".join(dict.fromkeys(stages[item[0].step].step.title for item in items)))


def _waves(stages: Sequence[MapStage], role: Role) -> list[_Wave]:
    groups: list[list[MapStage]] = []
    for stage in stages:
        if not groups or stage.source in groups[-1]:
            groups.append([])
        groups[-1].append(stage)
    taken: set[tuple[Folder, str]] = set()
    return [_wave_of(group, stages, taken, role) for group in groups]


def _run_in_one_pool(stages: Sequence[MapStage], resources: ResourcePlan, runner: Runner) -> None:
    """Runs the waves in order on one pool, and publishes each as it ends."""
    pool = CALLER if stages[0].step.is_remote else resources.pool
    waves = _waves(stages, pool)
    results = _results(stages, [item for wave in waves for item in wave.items], resources, runner)
    wave_of = {(task.folder, task.shard.name): wave for wave in waves for item in wave.items for task in item}
    for wave in waves:
        while not wave.is_done:
            wave.report()
            result = next(results)
            wave_of[result.folder, result.name].add(result)
        if wave.items:
            wave.report()
        wave.publish(pool.workers)
    list(results)  # lets the pool end


def _results(
    stages: Sequence[MapStage], items: list[list[ShardTask]], resources: ResourcePlan, runner: Runner
) -> Iterator[ShardResult]:
    """Yields each task's result. Tasks that were skipped for want of their input go to another pool."""
    steps = [stage.step for stage in stages]
    samplings = [sampling for step in steps for sampling in step.engine_samplings()]
    role = resources.generating if samplings else resources.pool
    engine = resources.engine_of(role, samplings)
    role = replace(role, stays_warm=not engine.kind.reserves_memory)
    if steps[0].is_remote:
        role = CALLER
    if samplings and items:
        log.info("Generating with %s", engine.kind.label)
    while items:
        done = set()
        for found in runner.pipe([(role, partial(ShardWorker, resources.device_of(role), engine, steps))], items):
            done |= {(result.folder, result.name) for result in found}
            yield from found
        left = [[task for task in item if (task.folder, task.shard.name) not in done] for item in items]
        items = list(filter(None, left))
        if items and not done:
            raise UserError(f"The shard {items[0][0].shard.name} has gone from the run folder. Run the job again.")


def add_map(
    graph: Graph, title: str, step: Step, identity: list[Any], over: list[Shard] | MapStage, needs: Sequence[Stage] = ()
) -> MapStage:
    """A stage that applies `step` to stored dialogues, or to another stage's output."""
    if isinstance(over, MapStage):
        build = partial(MapStage, needs=[over, *needs], step=step, inputs=over.outputs, source=over)
        return graph.add(f"{step.title} {title}", step.name, [over.key, *identity], build)
    build = partial(MapStage, needs=needs, step=step, inputs=over, source=None)
    return graph.add(f"{step.title} {title}", step.name, identity, build)
