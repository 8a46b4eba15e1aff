"""Filling a dataset of `offrl generate`: one pool generates while another scores."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from offrl.corpus.dataset import StoredCandidates
from offrl.corpus.dialogue import Example
from offrl.distributed.resources import ResourcePlan
from offrl.distributed.runner import Pool, Runner
from offrl.errors import UserError
from offrl.generation.interface import EngineConfig
from offrl.models.devices import DeviceSpec
from offrl.pipeline.graph import Stage
from offrl.pipeline.stages.generate import Generate
from offrl.pipeline.stages.map import ShardWorker, Step
from offrl.progress import Progress
from offrl.storage.folder import Folder
from offrl.storage.stage import MANIFEST, write_versioned

log = logging.getLogger(__name__)
UNSCORED = "unscored"
"""Shards wait here between the pools, so they outlive a crash and only their names travel."""


@dataclass
class DatasetManifest:
    """Which of a dataset's shards are done, as its manifest will say."""

    out: Folder
    about: dict[str, Any]
    shards: dict[str, Any] = field(default_factory=dict)
    unfinished: list[str] = field(default_factory=list)

    def write(self, complete: bool, **counts: int) -> dict[str, Any]:
        totals = sum((Counter(entry["counts"]) for entry in self.shards.values()), Counter())
        content = {"complete": complete, "counts": {**totals, **counts}, "shards": dict(sorted(self.shards.items()))}
        write_versioned(self.out, MANIFEST, self.about | content)
        return self.about | content

    def close(self, quarantined: int) -> dict[str, Any]:
        self.out.remove(UNSCORED)
        return self.write(complete=True, quarantined=quarantined)

    def survey(self, note_identity: Callable[[str], Any]) -> None:
        """Finds what earlier runs finished and what they did not. Damaged files are dropped."""
        dataset = StoredCandidates(self.out)
        listed = dataset.manifest()["shards"] if self.out.has(MANIFEST) else {}
        sizes = self.out.sizes()
        for path in sizes:
            part, _, name = path.partition("/")
            if part == "candidates" and f"dialogues/{name}" not in sizes:  # its rows would be there twice
                self.out.remove(path)
        for path in sizes:
            part, _, name = path.partition("/")
            if part != "dialogues" or not name.endswith(".parquet") or not self._note_dialogues(name, note_identity):
                continue
            files = listed.get(name, {}).get("files", {})
            if files and all(sizes.get(f"{part}/{name}") == file["bytes"] for part, file in files.items()):
                self.shards[name] = listed[name]
            elif f"candidates/{name}" in sizes and (examples := self._readable(name, "candidates")):
                self.shards[name] = dataset.entry(name, examples)
            else:
                if f"{UNSCORED}/{name}" in sizes:
                    self._readable(name, UNSCORED)
                self.unfinished.append(name)

    def _note_dialogues(self, name: str, note_identity: Callable[[str], Any]) -> bool:
        identities = []
        with suppress(UserError):
            identities = self.out.read_table(f"dialogues/{name}", ["identity"])[0].to_pylist()
        if not identities:
            log.warning("The shard %s is damaged, and is made again", name)
            for part in ("dialogues", UNSCORED, "candidates"):
                self.out.remove(f"{part}/{name}")
        for identity in identities:
            note_identity(identity)
        return bool(identities)

    def _readable(self, name: str, part: str) -> list[Example]:
        try:
            return StoredCandidates(self.out).shard(name).only(self.out / part).read()
        except UserError:
            log.warning("The shard %s/%s is damaged, and is made again", part, name)
            self.out.remove(f"{part}/{name}")
            return []


class _Generating:
    """An actor of the first pool."""

    def __init__(self, out: Folder, step: Step, device: DeviceSpec, engine: EngineConfig) -> None:
        self._out = out
        self._step = step
        self._worker = ShardWorker(device, engine)

    def __call__(self, name: str) -> str:
        if not (self._out / UNSCORED).has(name):
            self._worker.process(self._step, StoredCandidates(self._out).shard(name).only(), self._out / UNSCORED)
        return name


class _Scoring:
    """An actor of the second pool."""

    def __init__(self, out: Folder, step: Step, device: DeviceSpec) -> None:
        self._out = out
        self._step = step
        self._worker = ShardWorker(device, EngineConfig())

    def __call__(self, name: str) -> tuple[str, dict[str, Any]]:
        dataset = StoredCandidates(self._out)
        if not self._out.has(f"candidates/{name}"):  # or else an actor died before it could say so
            self._worker.process(self._step, dataset.shard(name).only(self._out / UNSCORED), self._out / "candidates")
        (self._out / UNSCORED).remove(name)
        return name, dataset.entry(name, dataset.shard(name).read())


@dataclass(frozen=True, eq=False)
class DatasetStage(Stage):
    """Generates and scores every unfinished shard of a dataset."""

    manifest: DatasetManifest
    generate: Generate
    score: Step

    def _left(self) -> list[str]:
        return [name for name in self.manifest.unfinished if name not in self.manifest.shards]

    def finished(self) -> bool:
        return not self._left()

    def engine(self, resources: ResourcePlan) -> EngineConfig:
        return resources.engine_of(resources.overlapped[0], self.generate.samplings)

    @classmethod
    def run(cls, stages: Sequence[Self], resources: ResourcePlan, runner: Runner) -> None:
        (stage,) = stages
        manifest = stage.manifest
        generators, scorers = resources.overlapped
        pools: list[Pool] = [
            (generators, partial(_Generating, manifest.out, stage.generate, resources.device, stage.engine(resources))),
            (scorers, partial(_Scoring, manifest.out, stage.score, resources.device)),
        ]
        left = stage._left()
        total = len(manifest.unfinished)
        Progress(stage.title, total - len(left), total, "shards").report()
        written_at = time.monotonic()
        for done, (name, entry) in enumerate(runner.pipe(pools, left), total - len(left) + 1):
            manifest.shards[name] = entry
            Progress(stage.title, done, total, "shards").report()
            if time.monotonic() - written_at > resources.compute.checkpoint_seconds:
                manifest.write(complete=False)  # spares the next run from reading these again
                written_at = time.monotonic()
