"""Everything that can be checked and planned before Ray or a model loads."""

import logging
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offrl.config.job import Job, Selection
from offrl.corpus.reading import describe
from offrl.corpus.splits import Splitter
from offrl.corpus.storing import Split, store_splits
from offrl.distributed.startup import require_training_extra
from offrl.errors import UserError
from offrl.evaluation.metrics import NAMES, SETTINGS, Perplexity
from offrl.evaluation.results import FEWEST_DIALOGUES
from offrl.models.sources import require_model
from offrl.pipeline.execution import waves
from offrl.pipeline.plan import Plan
from offrl.pipeline.planning import Planner
from offrl.pipeline.selecting import plan_selection
from offrl.pipeline.session import Session, check_apart
from offrl.pipeline.settings import cleaning_of, rule_of
from offrl.pipeline.stages import Stages, identity_of
from offrl.pipeline.suiting import check_models_suit
from offrl.rewards.bleurt import Bleurt
from offrl.storage.folder import Folder
from offrl.storage.stage import RUN, read_versioned

log = logging.getLogger(__name__)
JobSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass
class Prepared:
    job: Job | Selection
    splits: dict[str, Split]
    session: Session
    splitter: Splitter
    folders: tuple[str, ...]
    """Where reward modules are looked for."""

    def __post_init__(self) -> None:
        self._missing: dict[str, str] = {}
        self.plan = self._planned()

    def _planned(self) -> Stages:
        if isinstance(self.job, Selection):
            return plan_selection(self.job, self.splits)
        return Planner(self.job, self.splits, self.folders, self._missing).plan()

    def go_without(self, metric: str, reason: str) -> None:
        log.warning("%s is missing: %s", NAMES[metric], reason)
        self._missing[metric] = reason
        self.plan = self._planned()

    def require_models(self) -> None:
        """Only for what is left to do, so that a finished run needs no network."""
        if self.plan.finished():
            return
        require_training_extra()
        for key, name in self.plan.sources.items():
            require_model(name, key)
        if isinstance(self.job, Job):
            check_models_suit(self.job)
        split = self.job.evaluate.split
        if (count := self.splits[split].dialogues) < FEWEST_DIALOGUES:
            effect = f"Under {FEWEST_DIALOGUES}, intervals are too narrow and no winner is named"
            log.warning("The %s split has %d dialogue(s). %s", split, count, effect)
        if isinstance(self.plan, Plan) and not all(work.finished() for work in self.plan.evaluated.values()):
            for judge in (judge for judge in self.plan.metrics if isinstance(judge, Perplexity | Bleurt)):
                try:
                    require_model(judge.source, SETTINGS[judge.name])
                except UserError as error:
                    self.go_without(judge.name, str(error))

    def describe(self) -> str:
        resources = self.session.resources
        lines = [f"read: {describe(self.splitter.reader.counts)}"]
        lines += [f"{name}: {s.dialogues:,} dialogues, {s.turns:,} agent turns" for name, s in self.splits.items()]
        lines.append(f"training: {resources.learner}, ZeRO {resources.zero}")
        lines.append(f"generation: {resources.generating}, engine {resources.engine}; scoring: {resources.pool}")
        return "\n".join([*lines, *self.stages()])

    def stages(self, known: Collection[Any] = ()) -> list[str]:
        """`known` holds the identities of stages that will be done by then."""
        works = (work for wave in waves(self.plan, self.session.resources) for work in wave)
        return [f"{'reuse' if w.finished() else 'run':<6}{w.stage.title}" for w in works if identity_of(w) not in known]


def check_folders(job: Job | Selection) -> None:
    out = Folder.at(job.out)
    if out.is_local and Path(out.uri).exists() and not Path(out.uri).is_dir():
        raise UserError(f"out: {out} is a file, not a folder.")
    if out.has(RUN):
        read_versioned(out, RUN)
    elif taken := {"job.yaml", "models", "results.json", "report.html", "figures", "tables"} & set(out.children()):
        raise UserError(f"out: {out} is not a run folder, and a run would overwrite its {min(taken)}. Choose another.")
    check_apart(job)
    for other in map(Folder.at, job.reuse):
        if not other.has(RUN):
            raise UserError(f"reuse: {other} is not a run folder.")


def module_folders(source: JobSource) -> tuple[str, ...]:
    return tuple(map(str, [Path.cwd(), *([] if isinstance(source, Mapping) else [Path(source).resolve().parent])]))


@contextmanager
def prepared(job: Job | Selection, folders: tuple[str, ...], supposing: bool = False) -> Iterator[Prepared]:
    """Finds every fault that can be found without Ray or a model, and writes nothing to the run folder."""
    check_folders(job)
    with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
        splitter, unanswered = (
            Splitter(job.data, cleaning_of(job)),
            isinstance(job, Job) and not rule_of(job).needs_gold,
        )
        splits = store_splits(splitter, Folder(scratch), job.data.shard_size, job.data.limit.identity(), unanswered)
        yield Prepared(job, splits, Session.supposed(job) if supposing else Session.of(job), splitter, folders)
