"""Running a job: check everything, do what is not done, and report."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offrl.config.job import Job, Regeneration
from offrl.config.loading import dump_job, load_job
from offrl.corpus.reading import describe
from offrl.corpus.splits import Splitter
from offrl.corpus.storing import store_splits
from offrl.distributed.startup import announce_accepted, is_submitted, require_training_extra
from offrl.errors import UserError, storage_fault
from offrl.models.sources import folder_of, require_model
from offrl.pipeline.execution import Execution, waves
from offrl.pipeline.planning import Plan, Planner
from offrl.pipeline.regeneration import Regenerator
from offrl.pipeline.session import Session, check_apart
from offrl.pipeline.work import cleaning_of
from offrl.storage.folder import Folder
from offrl.storage.lease import lease
from offrl.storage.stage import RUN, read_versioned, write_versioned

log = logging.getLogger(__name__)
JobSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    session: Session
    splitter: Splitter
    folders: tuple[str, ...]
    """Where reward modules are looked for."""

    def describe(self) -> str:
        plan, resources = self.plan, self.session.resources
        lines = [f"read: {describe(self.splitter.reader.counts)}"]
        lines += [f"{name}: {s.dialogues:,} dialogues, {s.turns:,} agent turns" for name, s in plan.splits.items()]
        lines.append(f"training: {resources.learner}, ZeRO {resources.zero}")
        lines.append(f"generation and scoring: {resources.pool}, engine {resources.engine}")
        lines += [f"{'reuse' if w.finished() else 'run':<6}{w.stage.title}" for wave in waves(plan) for w in wave]
        return "\n".join(lines)


def _check_folders(job: Job) -> None:
    out = Folder.at(job.out)
    if out.is_local and Path(out.uri).exists() and not Path(out.uri).is_dir():
        raise UserError(f"out: {out} is a file, not a folder.")
    if out.has(RUN):
        read_versioned(out, RUN)
    elif taken := {"job.yaml", "models", "results.json", "report.html"} & set(out.children()):
        raise UserError(f"out: {out} is not a run folder, and a run would overwrite its {min(taken)}. Choose another.")
    check_apart(job)
    for other in map(Folder.at, job.reuse):
        if not other.has(RUN):
            raise UserError(f"reuse: {other} is not a run folder.")


@contextmanager
def prepared(
    source: JobSource, overrides: Sequence[str] = (), folders: tuple[str, ...] = (), supposing: bool = False
) -> Iterator[Prepared]:
    """Finds every fault that can be found without Ray or a model, and writes nothing to the run folder."""
    job = load_job(source, overrides)
    assert isinstance(job, Job)
    _check_folders(job)
    folders += tuple(map(str, [Path.cwd(), *([] if isinstance(source, Mapping) else [Path(source).resolve().parent])]))
    with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
        splitter = Splitter(job.data, cleaning_of(job))
        splits = store_splits(splitter, Folder(scratch), job.data.shard_size, job.data.limit.identity())
        plan = Planner(job, splits, folders).plan()
        yield Prepared(plan, Session.supposed(job) if supposing else Session.of(job), splitter, folders)


def _store_dialogues(plan: Plan, folder: Folder) -> None:
    stored = folder.sizes()
    for split in [*plan.splits.values(), *plan.samples.values()]:
        sizes = split.folder.sizes()
        split.folder.copy_to(folder, [s.name for s in split.shards if stored.get(s.name) != sizes[s.name]])


def execute(ready: Prepared) -> None:
    """The stages, without the report."""
    plan, job = ready.plan, ready.plan.job
    out, pending = Folder.at(job.out), [work for work in plan.works if not work.finished()]
    log.info("Read %s", describe(ready.splitter.reader.counts))
    for pair, count in ready.splitter.overlap.items():
        log.warning("%s dialogue(s) are in both %s, which flatters every model", f"{count:,}", pair)
    log.info("%d of %d stages are already done", len(plan.works) - len(pending), len(plan.works))
    if not out.has(RUN):
        write_versioned(out, RUN, {})
    out.write("job.yaml", dump_job(job))
    _store_dialogues(plan, out / "dialogues")
    if pending:
        with ready.session.runner(out) as runner:
            Execution(plan, ready.session.resources, runner).run()


def _train(source: JobSource, overrides: Sequence[str]) -> dict[str, Any]:
    with prepared(source, overrides) as ready:
        plan, out = ready.plan, Folder.at(ready.plan.job.out)
        if not all(work.finished() for work in plan.works):
            require_training_extra()
            require_model(plan.job.model, "model")
            require_model(plan.encoder.name, "reward.encoder")
        with lease(out):
            announce_accepted()
            execute(ready)
            from offrl.pipeline.reporting import publish_results

            results = publish_results(plan, out)
    log.info("The report is %s/report.html, and the models are in %s/models", out, out)
    return results


def _check_cluster(job: Job | Regeneration) -> None:
    """Before the chats are read, which may take long."""
    from offrl.distributed.cluster import check_client, check_nodes

    check_client()
    Session.of(job)
    named = {"model": job.model, "reward.encoder": job.reward.encoder}
    files = {key: (folder, "config.json") for key, name in named.items() if (folder := folder_of(name))}
    files |= {f"reuse.{n}": (Folder.at(other), RUN) for n, other in enumerate(getattr(job, "reuse", ()))}
    check_nodes(Folder.at(job.out), files)


def run(source: JobSource, overrides: Sequence[str] = ()) -> dict[str, Any]:
    job = load_job(source, overrides)
    with ExitStack() as stack:
        if is_submitted():
            from offrl.distributed.cluster import joined

            stack.enter_context(joined())
            _check_cluster(job)
        try:
            if isinstance(job, Job):
                return _train(source, overrides)
            require_training_extra()
            return Regenerator(job).run(Session.of(job))
        except OSError as error:
            raise storage_fault(error) from error


def describe_job(source: JobSource, overrides: Sequence[str] = ()) -> str:
    """What a run would do. A job that asks for more than this machine has is taken to be meant for a cluster."""
    job = load_job(source, overrides)
    if isinstance(job, Regeneration):
        return Regenerator(job).describe(Session.supposed(job))
    with prepared(source, overrides, supposing=True) as ready:
        return ready.describe()
