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
from offrl.models.decoding.interface import EngineConfig
from offrl.models.devices import DeviceSpec
from offrl.pipeline.graph import Stage
from offrl.pipeline.job import Regeneration
from offrl.pipeline.resources import ResourcePlan
from offrl.pipeline.runner import Lost, Pool, Runner
from offrl.pipeline.stages.dataset_manifest import UNSCORED, DatasetManifest
from offrl.pipeline.stages.generate import Generate
from offrl.pipeline.stages.ingest_dataset import AllRead, Sharder
from offrl.pipeline.stages.read_ahead import readers_of
from offrl.pipeline.stages.read_chats import BadRows, ChatReader, Chunk, PartRead
from offrl.pipeline.stages.step import ShardWorker, Step

log = logging.getLogger(__name__)


def _generator(out: Folder, step: Step, device: DeviceSpec, engine: EngineConfig) -> Callable[[str], str]:
    worker = ShardWorker(device, engine)

    def generate(name: str) -> str:
        if not (out / UNSCORED).has(name):
            worker.process(step, [StoredCandidates(out).shard(name).only()], out / UNSCORED)
        return name

    return generate


def _scorer(out: Folder, step: Step, device: DeviceSpec) -> Callable[[str], tuple[str, dict[str, Any]]]:
    worker = ShardWorker(device, EngineConfig())

    def score(name: str) -> tuple[str, dict[str, Any]]:
        dataset = StoredCandidates(out)
        if not out.has(f"candidates/{name}"):  # or else an actor died before it could say so
            worker.process(step, [dataset.shard(name).only(out / UNSCORED)], out / "candidates")
        (out / UNSCORED).remove(name)
        return name, dataset.entry(name, dataset.shard(name).read())

    return score


def _only_for(kinds: Any, build: Callable[..., Any], *arguments: Any) -> Callable[[Any], Any]:
    """Builds a worker that handles items of `kinds`, and passes any others on to a later pool."""
    work = build(*arguments)
    return lambda item: work(item) if isinstance(item, kinds) else item


@dataclass(frozen=True, eq=False)
class DatasetStage(Stage):
    """Generates and scores every unfinished shard of a dataset, and those that `parts` of the input go on to make."""

    job: Regeneration
    manifest: DatasetManifest
    generate: Generate
    score: Step
    parts: Sequence[Source] = ()

    def _left(self) -> list[str]:
        return [name for name in self.manifest.unfinished if name not in self.manifest.shards]

    def finished(self) -> bool:
        return self.manifest.quarantined is not None and not self._left()

    def engine(self, resources: ResourcePlan) -> EngineConfig:
        return resources.engine_of(resources.overlapped[0], self.generate.samplings)

    @property
    def _forgotten(self) -> set[str]:
        return set(self.manifest.about.get("forgotten", ()))

    def read_everything(self) -> None:
        """Reads and shards all the chats in this process, before any generation."""
        manifest = self.manifest
        manifest.survey()
        try:
            for found in chain.from_iterable(map(Sharder(self.job, 1), ChatReader(self.job, self._forgotten)(None))):
                if isinstance(found, AllRead):
                    manifest.quarantined = found.quarantined
        except UserError:
            manifest.remove_unlisted()
            raise
        manifest.unfinished += manifest.unlisted()
        log.info("%d shards are already done, and %d are left", len(manifest.shards), len(manifest.unfinished))

    def reading_pools(self, resources: ResourcePlan) -> list[Pool]:
        read = partial(_only_for, Source, ChatReader, self.job, self._forgotten)
        shard = partial(_only_for, Chunk | BadRows | PartRead, Sharder, self.job, len(self.parts))
        readers = readers_of(self.parts, resources.readers)
        return [(readers, read), (replace(readers, workers=1), shard)]

    def _working_pools(self, resources: ResourcePlan) -> list[Pool]:
        out = self.manifest.out
        generate = partial(_only_for, str, _generator, out, self.generate, resources.device, self.engine(resources))
        score = partial(_only_for, str, _scorer, out, self.score, resources.device)
        return list(zip(resources.overlapped, (generate, score), strict=True))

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
        for found in runner.pipe(pools, [*self._left(), *self.parts]):
            if isinstance(found, AllRead):
                manifest.quarantined = found.quarantined
                continue
            name, entry = found
            manifest.shards[name] = entry
            Progress(self.title, len(manifest.shards), total, "shards").report()
            if time.monotonic() - written_at > resources.compute.checkpoint_seconds:
                manifest.write(complete=False)  # spares the next run from reading these again
                written_at = time.monotonic()
