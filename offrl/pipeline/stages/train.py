"""The stage that trains a model, as the driver runs it. `train_worker` is what each worker then does."""

import logging
import sys
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from threading import Lock
from typing import TYPE_CHECKING, Any, Self

from offrl.core.config.training import OnPolicy
from offrl.core.errors import PackTooBig
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import MANIFEST, SAMPLES, read_versioned
from offrl.evaluation.metrics.health import CandidateHealth, one_sided
from offrl.pipeline.graph import Stage
from offrl.pipeline.resources import ResourcePlan
from offrl.pipeline.runner import Runner
from offrl.pipeline.stages.map import MapStage
from offrl.pipeline.stages.step import model_folder
from offrl.pipeline.stages.train_spec import LanguageTask, TrainSpec
from offrl.training.methods.registry import METHODS
from offrl.training.trainer import COLLAPSED

if TYPE_CHECKING:
    from offrl.training.rl.rollout_pool import RolloutPool

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class TrainStage(Stage):
    """Trains one model, and keeps its best epoch."""

    spec: TrainSpec
    candidates: MapStage | None = None
    """The stage that gives a method its offline training candidates."""

    def model(self) -> Folder:
        return model_folder(self.store)

    def history(self) -> list[dict[str, float]]:
        return self.store.history()

    def finished(self) -> bool:
        is_paused = self.spec.until and not self.store.folder.has(MANIFEST) and len(self.history()) >= self.spec.until
        return bool(is_paused) or super().finished()

    def outline(self) -> dict[str, Any]:
        return super().outline() | {"epochs": self.spec.settings.epoch_count if self.spec.settings else 0}

    def reward_at_pause(self) -> float:
        last = self.history()[: self.spec.until][-1]
        return -sys.float_info.max if COLLAPSED in last else last["validation_reward"]

    def last_samples(self) -> list[dict[str, Any]]:
        name = f"{SAMPLES}/{len(self.history())}.json"
        return list(read_versioned(self.store.folder, name)["samples"]) if self.store.folder.has(name) else []

    def candidate_stages(self) -> list[MapStage]:
        """The chain of stages that made its candidates."""
        stages = []
        stage = self.candidates
        while stage:
            stages.append(stage)
            stage = stage.source
        return stages

    def cuts(self) -> tuple[float, ...]:
        """The scores, fixed beforehand, at which its method parts better replies from worse."""
        spec = self.spec
        if not spec.settings or not isinstance(spec.task, LanguageTask):
            return ()
        return METHODS[spec.kind].method.cuts(spec.settings, spec.task.rule.cut)

    def warnings(self) -> list[str]:
        """Whether those cuts miss its candidates altogether."""
        if not self.candidates or not isinstance(self.spec.task, LanguageTask) or not self.cuts():
            return []
        warning = one_sided(self.candidates.outputs, self.spec.task.rule.score, self.cuts())
        return [f"{self.title}: {warning}"] if warning else []

    def role(self, resources: ResourcePlan) -> Hashable:
        if not self.spec.rollouts:
            return "offline"
        return resources.engine_of(resources.generator, [self.spec.rollouts.sampling]).kind

    @classmethod
    def run(cls, stages: Sequence[Self], resources: ResourcePlan, runner: Runner) -> None:
        for stage in stages:
            if stage.store.damaged():
                log.warning("%s: its model has been damaged, so it is trained again", stage.title)
                stage.store.folder.remove("")
        for candidates, task in {stage.candidates: stage.spec.task for stage in stages}.items():
            if candidates and isinstance(task, LanguageTask):
                _review(candidates, task.rule.threshold)
        for stage in stages:
            for warning in stage.warnings():
                log.warning("%s", warning)
        if resources.lane and len(stages) > 1:
            _train_side_by_side(stages, resources.lane, resources.lanes, runner)
        else:
            _train_in_turn(stages, resources, runner)


def _train_in_turn(
    stages: Sequence[TrainStage], resources: ResourcePlan, runner: Runner, placing: "Lock | None" = None
) -> None:
    """`placing` is held until every process is placed, since roles share a GPU rightly only if they start in order."""
    # Reward tokens first, since the vocabulary of an engine that they share cannot grow.
    ordered = sorted(stages, key=lambda stage: -stage.spec.reward_tokens)
    models = [(stage.store, stage.spec) for stage in ordered]
    pack_tokens = resources.compute.pack_tokens
    with ExitStack() as stack:
        with placing or nullcontext():
            pool = stack.enter_context(_rollout_pool([stage.spec for stage in stages], resources, runner))
            role = resources.loop_learner if pool else resources.learner
            if placing and pool and role.gpus:
                runner.train(role, methodcaller("barrier"))
        while True:
            try:
                return runner.train(role, partial(_train_all, models, resources, pool, pack_tokens))
            except PackTooBig as error:
                log.warning("%s; training resumes from its last checkpoint", error)
                pack_tokens = error.pack_tokens


def _train_side_by_side(stages: Sequence[TrainStage], lane: ResourcePlan, lanes: int, runner: Runner) -> None:
    """Deals the stages out to lanes, each of which has its own workers."""
    lanes = min(lanes, len(stages))
    log.info("Training %d models, %d at a time", len(stages), lanes)
    placing = Lock()
    threads = ThreadPoolExecutor(lanes)
    with ExitStack() as stack:
        stack.callback(threads.shutdown, wait=False)  # a lane's thread ends once its workers are closed
        runners = [stack.enter_context(runner.lane()) for _ in range(lanes)]
        work = [threads.submit(_train_in_turn, stages[n::lanes], lane, own, placing) for n, own in enumerate(runners)]
        for ended in as_completed(work):
            ended.result()


def _train_all(*arguments: Any) -> None:
    """Imports transformers only in the workers, since it would hold the driver up for seconds."""
    from offrl.pipeline.stages.train_worker import train_all

    train_all(*arguments)


def _review(candidates: MapStage, threshold: float) -> None:
    """Logs the candidates' health, before hours are spent training on them."""
    health = CandidateHealth.of(candidates.outputs, threshold)
    log.info("%s", health.summary())
    for warning in health.warnings():
        log.warning("%s", warning)


@contextmanager
def _rollout_pool(
    specs: Sequence[TrainSpec], resources: ResourcePlan, runner: Runner
) -> Iterator["RolloutPool | None"]:
    """Generators and scorers, for methods that run in the RL loop. All of a job's methods have one reward."""
    task = specs[0].task
    if not isinstance(task, LanguageTask) or not task.rollouts:
        yield None
        return
    from offrl.training.rl.rollout_pool import RolloutPool
    from offrl.training.rl.workers import GeneratorWorker, ScorerWorker

    engine = resources.engine_of(resources.generator, [spec.rollouts.sampling for spec in specs if spec.rollouts])
    overlaps = any(isinstance(spec.settings, OnPolicy) and spec.settings.overlap for spec in specs)
    engine = replace(engine, sleeps=resources.engine_sleeps, keeps_logprobs=overlaps)
    log.info("Starting the actor loop; the engine is %s", engine.kind.label)
    generator = partial(GeneratorWorker, resources.device, engine)
    scorer = partial(ScorerWorker, resources.device, task.rule, task.rollouts.encoder, task.rollouts.rewards)
    broadcast = runner.broadcast() if resources.compute.sync == "broadcast" else None
    with (
        runner.actors(resources.generator, generator) as generators,
        runner.actors(resources.scorer, scorer) as scorers,
    ):
        yield RolloutPool(generators, scorers, resources.compute.sync_tolerance, engine.sleeps, broadcast)
