"""Running a plan's unfinished stages, in waves that share a pool of actors or a process group."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from operator import methodcaller
from typing import Any

from offrl.distributed.resources import Resources
from offrl.distributed.runner import Runner, despite_losses
from offrl.errors import PackTooBig
from offrl.generation.decoding import Decoding
from offrl.pipeline import steps
from offrl.pipeline.plan import Plan
from offrl.pipeline.selector_steps import Distract, Match, Select
from offrl.pipeline.settings import rule_of
from offrl.pipeline.stages import Stages, Work
from offrl.pipeline.steps import Generate, Settle, Step
from offrl.pipeline.work import Done, IndexWork, ShardWork, ShardWorker, TrainWork
from offrl.progress import Progress
from offrl.storage.folder import Folder
from offrl.storage.stage import MANIFEST, POINTER

log = logging.getLogger(__name__)
_STEPS = (
    (steps.Generate,),
    (steps.Propose, steps.Recall, steps.Gather, steps.Retrieve, Distract),
    (steps.Score,),
    (steps.Settle,),
    (steps.Call,),
    (steps.Measure, steps.Rank, Select, Match, steps.Track),
)


def _decodings(works: Sequence[Work]) -> list[Decoding]:
    found: list[Decoding] = []
    for work in works:
        if isinstance(work, TrainWork) and work.collect:
            found.append(work.collect)
        elif isinstance(work, ShardWork) and isinstance(work.step, Generate):
            found += work.step.decodings
    return found


def _on_vllm(work: Work, resources: Resources) -> bool:
    return bool(_decodings([work])) and resources.engine_of(resources.generating, _decodings([work])).name == "vllm"


def _turn(work: Work, resources: Resources) -> int:
    """Within a phase: indexing, the data steps in their order, offline training, and the actor loop."""
    if isinstance(work, ShardWork):
        place = next(index for index, kinds in enumerate(_STEPS) if isinstance(work.step, kinds))
        return place if _on_vllm(work, resources) else max(1, place)  # the tree decoder shares a pool with other steps
    return len(_STEPS) + bool(work.collect) if isinstance(work, TrainWork) else -1


def waves(plan: Stages, resources: Resources) -> list[list[Work]]:
    turn = partial(_turn, resources=resources)
    return [list(wave) for phase in plan.phases for _, wave in groupby(sorted(phase, key=turn), turn)]


def _stored(works: list[Work]) -> Any:
    """Changes with every finished shard and checkpoint, and with nothing that a failed attempt leaves."""
    folders = [work.stage.folder for work in works]
    pointers = [folder.read(POINTER) for folder in folders if folder.has(POINTER)]
    return pointers, [name for folder in folders for name in folder.sizes() if name.endswith((".parquet", MANIFEST))]


def _by_index(known: list[Step], *hardware: Any) -> Callable[[list[Any]], list[Done]]:
    """A step may list a whole split, so each worker gets it once rather than with every shard."""
    worker = ShardWorker(*hardware)
    return lambda tasks: worker([(known[index], shard, folder) for index, shard, folder in tasks])


class Execution:
    def __init__(self, plan: Stages, resources: Resources, runner: Runner) -> None:
        self._plan, self._resources, self._runner = plan, resources, runner
        self._budget: int | None = None

    def run(self) -> None:
        for wave in waves(self._plan, self._resources):
            pending = [work for work in wave if not work.finished()]
            for works in self._together(pending):
                attempt: Any = {TrainWork: self._train, IndexWork: self._index, ShardWork: self._map}[type(works[0])]
                despite_losses(partial(attempt, works), partial(_stored, works))

    def _together(self, works: list[Work]) -> list[list[Any]]:
        """vLLM gives its memory back only when its process ends, so each of its models gets new actors."""
        groups: dict[Any, list[Work]] = defaultdict(list)
        for work in works:
            if isinstance(work, TrainWork):
                model = work.stage if work.collect else None
            else:
                model = work.step.tool if isinstance(work, ShardWork) and isinstance(work.step, Generate) else None
            groups[model if _on_vllm(work, self._resources) else None].append(work)
        return list(groups.values())

    def _train(self, works: list[TrainWork]) -> None:
        from offrl.pipeline.fitting import Fitting

        plan, resources = self._plan, self._resources
        for work in works:
            if work.stage.damaged():
                log.warning("%s: its model has been damaged, so it is trained again", work.stage.title)
                work.stage.folder.remove("")
        with ExitStack() as stack:
            crew, role = None, resources.learner
            if works[0].collect:
                from offrl.online.actors import GeneratorActor, ScorerActor
                from offrl.online.crew import Crew

                assert isinstance(plan, Plan)
                engine = resources.engine_of(resources.generator, _decodings(works))
                log.info("Starting the actor loop; the engine is %s", _ENGINES[engine.name])
                generator = partial(GeneratorActor, self._resources.device, engine)
                scorer = partial(ScorerActor, self._resources.device, rule_of(plan.job), plan.encoder, plan.judges)
                generators = stack.enter_context(self._runner.actors(resources.generator, generator))
                scorers = stack.enter_context(self._runner.actors(resources.scorer, scorer))
                crew, role = Crew(generators, scorers, plan.job.compute.sync_tolerance), resources.loop_learner
            while True:
                try:
                    return self._runner.train(
                        role,
                        partial(Fitting(plan.job, resources.zero, resources.device, crew, self._budget).run, works),
                    )
                except PackTooBig as error:
                    log.warning("%s; training resumes from its last checkpoint", error)
                    self._budget = error.args[1]

    def _index(self, works: list[IndexWork]) -> None:
        if left := [work for work in works if not work.finished()]:
            log.info("Indexing the logs for %d model(s)", len(left))
            run = methodcaller("run", self._resources.device)
            list(self._runner.pipe([(self._resources.pool, lambda: run)], left))

    def _map(self, works: list[ShardWork]) -> None:
        bundles: dict[Any, dict[Folder, Any]] = defaultdict(dict)
        sizes: Counter[Folder] = Counter()
        for index, work in enumerate(works):
            folder = work.stage.folder
            if work.stage.damaged():
                log.warning("%s: damaged shards are made again", work.stage.title)
            missing = work.missing()
            if isinstance(work.step, Settle) and work.after and not work.after.facts()["approximate"]:
                work.after.stage.folder.copy_to(folder, [shard.name for shard in missing])  # fp32 already
                continue
            for shard in missing:
                bundle = bundles[work.step.tool if work.step.reuses_texts else folder, shard.name]
                sizes[folder] += shard.size * (folder not in bundle)
                bundle[folder] = (index, shard, folder)
        results: list[Done] = []
        if bundles:
            title, done = type(works[0].step).__name__.lower(), 0
            role = self._resources.pool
            if any(isinstance(work.step, Generate) for work in works):
                role = self._resources.generating
                log.info("Generating with %s", _ENGINES[self._resources.engine_of(role, _decodings(works)).name])
            Progress(title, 0, sizes.total(), "dialogues").report()
            worker = partial(
                _by_index,
                [work.step for work in works],
                self._resources.device,
                self._resources.engine_of(role, _decodings(works)),
            )
            items = [list(bundle.values()) for bundle in bundles.values()]
            for found in self._runner.pipe([(role, worker)], items):
                results += found
                done += sum(result.dialogues for result in found)
                Progress(title, done, sizes.total(), "dialogues", done, {"dialogues": done}).report()
        for folder, work in {work.stage.folder: work for work in works}.items():
            self._publish(work, [result for result in results if result.folder == folder])

    def _publish(self, work: ShardWork, results: list[Done]) -> None:
        before, folder = work.facts(), work.stage.folder
        names = [name for name in folder.sizes() if name.endswith(".parquet")]
        # Shards left by a run that was stopped have sent no result, so they are asked directly.
        unknown = len(names) - len(before["files"]) > len(results)
        approximate = any(result.approximate for result in results) or (
            unknown and any(True in folder.read_table(name, ["approximate"])[0].to_pylist() for name in names)
        )
        work.stage.publish(
            names,
            seconds=before.get("seconds", 0) + sum(result.seconds for result in results) / self._resources.pool.workers,
            timed_dialogues=before.get("timed_dialogues", 0) + sum(result.dialogues for result in results),
            approximate=bool(before.get("approximate") or approximate),
        )


_ENGINES = {"tree": "the tree decoder", "vllm": "vLLM"}
