"""`offrl generate`: candidates for every turn of a corpus, generated and scored at once on two pools."""

import logging
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any

from offrl.config.job import Regeneration
from offrl.corpus.dataset import KIND, StoredCandidates
from offrl.corpus.files import sources
from offrl.corpus.reading import describe
from offrl.corpus.shards import write_candidates
from offrl.distributed.resources import Resources
from offrl.distributed.runner import Pool, Runner, despite_losses
from offrl.distributed.startup import announce_accepted
from offrl.errors import UserError
from offrl.generation.decoding import Decoding, Engine
from offrl.models.card import Card
from offrl.models.devices import DeviceSpec
from offrl.models.sources import model_identity, require_model
from offrl.pipeline.intake import BAD, Intake, intake
from offrl.pipeline.session import Session, check_apart
from offrl.pipeline.settings import decoding_of
from offrl.pipeline.steps import Generate
from offrl.pipeline.work import ShardWorker
from offrl.progress import Progress
from offrl.rewards.encoders import Encoder
from offrl.storage.folder import Folder
from offrl.storage.lease import lease
from offrl.storage.stage import MANIFEST, fingerprint, write_versioned

log = logging.getLogger(__name__)
_UNSCORED = "unscored"


class _Generating:
    """Its shards wait in the dataset's folder, so they outlive a crash and only their names travel."""

    def __init__(self, out: Folder, step: Generate, *hardware: Any) -> None:
        self._out, self._step, self._worker = out, step, ShardWorker(*hardware)

    def __call__(self, name: str) -> str:
        if not (self._out / _UNSCORED).has(name):
            shard = StoredCandidates(self._out).shard(name).only()
            self._worker([(self._step, shard, self._out / _UNSCORED)])
        return name


@dataclass
class _Scoring:
    out: Folder
    encoder: Encoder
    threshold: float
    device: DeviceSpec

    @cached_property
    def _scorer(self) -> Any:
        from offrl.rewards.scoring import Scorer

        return Scorer(self.encoder, self.device.open())

    def __call__(self, name: str) -> tuple[str, dict[str, Any]]:
        dataset = StoredCandidates(self.out)
        if self.out.has(f"candidates/{name}"):  # by an actor that died before it could say so
            examples = dataset.shard(name).read()
        else:
            unscored = dataset.shard(name).only(self.out / _UNSCORED).read()
            examples = self._scorer.settle(self._scorer.score(unscored), self.threshold)
            write_candidates(self.out / "candidates", name, examples)
        (self.out / _UNSCORED).remove(name)
        return name, dataset.entry(name, examples)


class Regenerator:
    def __init__(self, job: Regeneration) -> None:
        """Finds every fault that it can without reading the chats, and writes nothing."""
        self._job, self._out, self._model = job, Folder.at(job.out), Folder.at(job.model)
        self._card, self._dataset = Card.read(self._model), StoredCandidates(self._out)
        reward = job.reward.over(self._card.reward)
        self.encoder, self._threshold = Encoder.named(reward.encoder, reward.layer, reward.baseline), reward.threshold
        self._decoding: Decoding = decoding_of(job.candidates, job.seed)
        if job.data.path:
            sources(job.data.path)
        check_apart(job)
        require_model(self.encoder.name, "reward.encoder")
        settings = asdict(self._decoding) | {"threshold": self._threshold, "precision": job.compute.precision}
        self._about = {
            "kind": KIND,
            "model": {"path": str(self._model), "fingerprint": fingerprint(model_identity(str(self._model)))},
            "encoder": asdict(self.encoder) | {"fingerprint": fingerprint(model_identity(self.encoder.name))},
            "settings": settings,
        }
        self._shards: dict[str, Any] = {}
        self._check_folder()

    def _check_folder(self) -> None:
        if StoredCandidates.at(self._out.uri):
            made = self._dataset.manifest()
            for section in ("model", "encoder", "settings"):
                for key, value in made[section].items():
                    if key not in ("path", "name") and value != self._about[section][key]:  # type: ignore[index]
                        what = f"{key}={value}" if key != "fingerprint" else f"another {section}"
                        raise UserError(f"{self._out} was made with {what}. Keep to that, or choose another folder.")
        elif self._out.has("") and not self._out.is_folder():
            raise UserError(f"out: {self._out} is a file, not a folder.")
        elif [name for name in self._out.children() if name != "lease.json" and not name.startswith(".")]:
            raise UserError(f"out: {self._out} holds other files. Choose a new or empty folder.")

    def _publish(self, complete: bool, **counts: int) -> dict[str, Any]:
        totals = sum((Counter(entry["counts"]) for entry in self._shards.values()), Counter())
        content = {"complete": complete, "counts": {**totals, **counts}, "shards": dict(sorted(self._shards.items()))}
        write_versioned(self._out, MANIFEST, self._about | content)
        return self._about | content

    def _survey(self, taken: Intake) -> list[str]:
        """Notes what earlier runs finished, and returns the shards that they did not. Damaged files are dropped."""
        listed = self._dataset.manifest()["shards"] if self._out.has(MANIFEST) else {}
        sizes, unfinished = self._out.sizes(), []
        for path in (path for path in sizes if path.startswith("candidates/")):
            if f"dialogues/{path.removeprefix('candidates/')}" not in sizes:  # its rows would be there twice
                self._out.remove(path)
        for name in (path.removeprefix("dialogues/") for path in sizes if _is_shard(path)):
            identities = None
            with suppress(UserError):
                identities = self._out.read_table(f"dialogues/{name}", ["identity"])[0].to_pylist()
            if not identities:
                log.warning("The shard %s is damaged, and is made again", name)
                for part in ("dialogues", _UNSCORED, "candidates"):
                    self._out.remove(f"{part}/{name}")
                continue
            for identity in identities:
                taken.is_new(identity)
            files = listed.get(name, {}).get("files", {})
            if files and all(sizes.get(f"{part}/{name}") == file["bytes"] for part, file in files.items()):
                self._shards[name] = listed[name]
            elif f"candidates/{name}" in sizes and (examples := self._readable(name, "candidates")):
                self._shards[name] = self._dataset.entry(name, examples)
            else:
                if f"{_UNSCORED}/{name}" in sizes:
                    self._readable(name, _UNSCORED)
                unfinished.append(name)
        return unfinished

    def _readable(self, name: str, part: str) -> list[Any]:
        try:
            return self._dataset.shard(name).only(self._out / part).read()
        except UserError:
            log.warning("The shard %s/%s is damaged, and is made again", part, name)
            self._out.remove(f"{part}/{name}")
            return []

    def _fill(self, names: list[str], resources: Resources, runner: Runner) -> None:
        compute, saved = self._job.compute, time.monotonic()
        step = Generate(self._model, (self._decoding,))
        generating = partial(_Generating, self._out, step, resources.device, self._engine(resources))
        scoring = partial(_Scoring, self._out, self.encoder, self._threshold, resources.device)
        left = [name for name in names if name not in self._shards]
        Progress("generate", len(names) - len(left), len(names), "shards").report()
        stages: list[Pool] = [(resources.overlapped[0], generating), (resources.overlapped[1], scoring)]
        for done, (name, entry) in enumerate(runner.pipe(stages, left), len(names) - len(left) + 1):
            self._shards[name] = entry
            Progress("generate", done, len(names), "shards").report()
            if time.monotonic() - saved > compute.checkpoint_seconds:  # spares the next run from reading these again
                self._publish(False)
                saved = time.monotonic()

    def _engine(self, resources: Resources) -> Engine:
        return resources.engine_of(resources.overlapped[0], [self._decoding])

    def describe(self, session: Session) -> str:
        generators, scorers = session.resources.overlapped
        done = len(self._dataset.manifest()["shards"]) if self._out.has(MANIFEST) else 0
        lines = [f"generation: {generators}, engine {self._engine(session.resources).name}", f"scoring: {scorers}"]
        return "\n".join([*lines, f"reuse {done:,} shards", "run   generate and score every other dialogue"])

    def run(self, session: Session, runner: Runner | None = None) -> dict[str, Any]:
        with lease(self._out), ExitStack() as stack:
            announce_accepted()
            with intake() as taken:
                unfinished = self._survey(taken)
                if not self._out.has(MANIFEST):  # an earlier dataset stays usable if the new chats prove bad
                    self._publish(False)
                added, counts = taken.take(self._job, self._card.cleaning, self._out)
            log.info("Read %s", describe(counts))
            log.info("%d shards are already done, and %d are left", len(self._shards), len(unfinished) + len(added))
            if names := unfinished + added:
                self._publish(False)
                runner = runner or stack.enter_context(session.runner(self._out, boards=False))
                despite_losses(partial(self._fill, names, session.resources, runner), lambda: len(self._shards))
            self._out.remove(_UNSCORED)
            return self._publish(True, quarantined=counts[BAD])


def _is_shard(path: str) -> bool:
    return path.startswith("dialogues/") and path.endswith(".parquet")
