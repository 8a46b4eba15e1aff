"""The stage that trains a model, as the driver runs it. `train_worker` is what each worker then does."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from offrl.core.config.training import OnPolicy
from offrl.core.errors import PackTooBig
from offrl.core.storage.folder import Folder
from offrl.evaluation.metrics.health import CandidateHealth, one_sided
from offrl.pipeline.graph import Stage
from offrl.pipeline.resources import ResourcePlan
from offrl.pipeline.runner import Runner
from offrl.pipeline.stages.map import MapStage
from offrl.pipeline.stages.step import model_folder
from offrl.pipeline.stages.train_spec import LanguageTask, TrainSpec
from offrl.training.methods.registry import METHODS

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
        # Reward tokens first, since the vocabulary of an engine that they share cannot grow.
        ordered = sorted(stages, key=lambda stage: -stage.spec.reward_tokens)
        models = [(stage.store, stage.spec) for stage in ordered]
        pack_tokens = resources.compute.pack_tokens
        with _rollout_pool([stage.spec for stage in stages], resources, runner) as pool:
            role = resources.loop_learner if pool else resources.learner
            while True:
                try:
                    return runner.train(role, partial(_train_all, models, resources, pool, pack_tokens))
                except PackTooBig as error:
                    log.warning("%s; training resumes from its last checkpoint", error)
                    pack_tokens = error.pack_tokens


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
