"""Filling a dataset of `offrl generate`: one pool generates while another scores, and a large input is still read."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Self

from offrl.core.errors import UserError
from offrl.core.progress import Progress
from offrl.core.storage.folder import Folder
from offrl.data.dataset import StoredCandidates
from offrl.data.files import Source
from offrl.data.text.guard import Guard
from offrl.evaluation.metrics.dataset_health import Glance
from offrl.models.decoding.interface import EngineConfig
from offrl.models.devices import DeviceSpec
from offrl.pipeline.graph import Stage
from offrl.pipeline.job import Regeneration
from offrl.pipeline.resources import CALLER, ResourcePlan, Role
from offrl.pipeline.runner import Lost, Pool, Runner
from offrl.pipeline.stages.dataset_manifest import UNSCORED, DatasetManifest
from offrl.pipeline.stages.dataset_scores import DatasetScoring, ShardScorer
from offrl.pipeline.stages.ingest_dataset import AllRead, Sharder
from offrl.pipeline.stages.read_ahead import readers_of
from offrl.pipeline.stages.read_chats import BadRows, ChatReader, Chunk, PartRead, Preparation
from offrl.pipeline.stages.step import ShardWorker, Step
from offrl.rewards.bleurt import Bleurt

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAMPLES = 30


def _generator(
    out: Folder, for_train: Step, for_others: Step, device: DeviceSpec, engine: EngineConfig
) -> Callable[[str], str]:
    worker = ShardWorker(device, engine)

    def generate(name: str) -> str:
        if not (out.has(f"{UNSCORED}/{name}") or out.has(f"candidates/{name}")):
            step = for_train if name.startswith("train/") else for_others
            worker.process(step, [StoredCandidates(out).shard(name).only()], out / UNSCORED)
        return name

    return generate


def _only_for(kinds: Any, build: Callable[..., Any], *arguments: Any) -> Callable[[Any], Any]:
    """Builds a worker that handles items of `kinds`, and passes any others on to a later pool."""
    work = build(*arguments)
    return lambda item: work(item) if isinstance(item, kinds) else item


@dataclass(frozen=True, eq=False)
class DatasetStage(Stage):
    """Generates and scores every unfinished shard of a dataset, and those that `parts` of the input go on to make."""

    job: Regeneration
    manifest: DatasetManifest
    preparation: Preparation
    for_train: Step
    for_others: Step
    """The steps that write replies: for the training split, and for held-out chats and those with no split."""
    scoring: DatasetScoring
    guard: Guard | None
    parts: Sequence[Source] = ()

    def _left(self) -> list[str]:
        return [name for name in self.manifest.unfinished if name not in self.manifest.shards]

    def finished(self) -> bool:
        return self.manifest.quarantined is not None and not self._left()

    def engine(self, resources: ResourcePlan) -> EngineConfig:
        return resources.engine_of(self.roles(resources)[0], self.for_train.engine_samplings())

    def roles(self, resources: ResourcePlan) -> tuple[Role, Role]:
        """The generators and the scorers. A pool that runs no model leaves its devices to the other."""
        generators, scorers = resources.overlapped
        if not self.for_train.engine_samplings():
            generators = CALLER
            scorers = scorers if resources.compute.scorers else resources.pool
        if not (self.scoring.encoder or any(isinstance(reward, Bleurt) for reward in self.scoring.rewards)):
            scorers = Role(resources.compute.scorers or 1, 1, beside_driver=not resources.compute.scorers)
            if generators != CALLER and resources.compute.tensor_parallel == 1:
                generators = resources.generating
            scorers = replace(scorers, takes_turns=True)
        return generators, scorers

    @property
    def _forgotten(self) -> set[str]:
        return set(self.manifest.about.get("forgotten", ()))

    def read_everything(self) -> None:
        """Reads and shards all the chats in this process, before any generation."""
        manifest = self.manifest
        manifest.survey()
        try:
            for found in chain.from_iterable(
                map(Sharder(self.job, 1), ChatReader(self.job, self.preparation, self._forgotten)(None))
            ):
                if isinstance(found, AllRead):
                    manifest.quarantined = found.quarantined
        except UserError:
            manifest.remove_unlisted()
            raise
        manifest.unfinished += manifest.unlisted()
        log.info("%d shards are already done, and %d are left", len(manifest.shards), len(manifest.unfinished))

    def reading_pools(self, resources: ResourcePlan) -> list[Pool]:
        read = partial(_only_for, Source, ChatReader, self.job, self.preparation, self._forgotten)
        shard = partial(_only_for, Chunk | BadRows | PartRead, Sharder, self.job, len(self.parts))
        readers = readers_of(self.parts, resources.readers)
        return [(readers, read), (replace(readers, workers=1), shard)]

    def _working_pools(self, resources: ResourcePlan) -> list[Pool]:
        out = self.manifest.out
        generators, scorers = self.roles(resources)
        writing = self.for_train, self.for_others, resources.device_of(generators), self.engine(resources)
        generate = partial(_only_for, str, _generator, out, *writing)
        score = partial(_only_for, str, ShardScorer, out, self.scoring, resources.device_of(scorers), self.guard)
        return [(generators, generate), (scorers, score)]

    @classmethod
    def run(cls, stages: Sequence[Self], resources: ResourcePlan, runner: Runner) -> None:
        (stage,) = stages
        if stage.parts:
            stage._read_and_generate(resources, runner)
        else:
            stage.manifest.write(complete=False)
            stage._generate(stage._working_pools(resources), resources, runner)

    def _read_and_generate(self, resources: ResourcePlan, runner: Runner) -> None:
        manifest = self.manifest
        manifest.survey()  # an attempt that lost a process has written shards too
        manifest.quarantined = None
        manifest.write(complete=False)
        log.info("%d shards are already done. Generation starts while the chats are read", len(manifest.shards))
        try:
            self._generate(self.reading_pools(resources) + self._working_pools(resources), resources, runner)
        except UserError:
            manifest.remove_unlisted()
            raise
        # Ray Data replaces an actor that died while idle, and says nothing.
        if manifest.quarantined is None or manifest.unlisted():
            raise Lost("A reader", "the reading did not end")

    def _generate(self, pools: list[Pool], resources: ResourcePlan, runner: Runner) -> None:
        manifest = self.manifest
        total = math.inf if self.parts else len(manifest.shards) + len(self._left())
        Progress(self.title, len(manifest.shards), total, "shards").report()
        written_at = time.monotonic()
        shown_at = -math.inf
        seen = Glance()
        for found in runner.pipe(pools, [*self._left(), *self.parts]):
            if isinstance(found, AllRead):
                manifest.quarantined = found.quarantined
                continue
            manifest.shards[found.name] = found.entry
            seen.add(found.glance)
            is_last = len(manifest.shards) == total
            if is_last or time.monotonic() - shown_at > _SECONDS_BETWEEN_SAMPLES:
                log.info("%s", seen.summary())
                shown_at = time.monotonic()
            if not is_last and (reason := seen.reason_to_stop(self.job.max_unusable_share)):
                manifest.write(complete=False)
                raise UserError(f"Stopped early: {reason} To go on as it is, set max_unusable_share=1.")
            Progress(self.title, len(manifest.shards), total, "shards").report()
            if time.monotonic() - written_at > resources.compute.checkpoint_seconds:
                manifest.write(complete=False)  # spares the next run from reading these again
                written_at = time.monotonic()
        if warning := seen.warning():
            log.warning("%s", warning)
