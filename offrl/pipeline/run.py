"""Running a job: check everything, do what is not done, and report."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offrl.config.job import Job
from offrl.config.loading import dump_job, load_job
from offrl.corpus.reading import describe
from offrl.corpus.splits import Splitter
from offrl.corpus.storing import store_splits
from offrl.distributed.resources import Resources, local_hardware, plan_resources
from offrl.distributed.runner import InProcess, Runner
from offrl.distributed.startup import connected_hardware, embedded, require_training_extra
from offrl.errors import UserError
from offrl.models.sources import require_model
from offrl.pipeline.display import showing_progress
from offrl.pipeline.execution import Execution, waves
from offrl.pipeline.planning import Plan, Planner
from offrl.pipeline.work import cleaning_of
from offrl.storage.folder import Folder
from offrl.storage.lease import lease
from offrl.storage.stage import RUN, read_versioned, write_versioned

log = logging.getLogger(__name__)
JobSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    resources: Resources
    hardware: tuple[int, int]
    splitter: Splitter

    def describe(self) -> str:
        plan, resources = self.plan, self.resources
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
    if job.data.path and "://" not in job.data.path and f"{out}/".startswith(f"{Folder.at(job.data.path)}/"):
        raise UserError(f"out: {out} lies inside data.path, where its files would be read as chats. Choose another.")
    for other in map(Folder.at, job.reuse):
        if not other.has(RUN):
            raise UserError(f"reuse: {other} is not a run folder.")


@contextmanager
def prepared(source: JobSource, overrides: Sequence[str] = ()) -> Iterator[Prepared]:
    """Finds every fault that can be found without Ray or a model, and writes nothing to the run folder."""
    job = load_job(source, overrides)
    _check_folders(job)
    folders = [Path.cwd(), *([] if isinstance(source, Mapping) else [Path(source).resolve().parent])]
    with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
        splitter = Splitter(job.data, cleaning_of(job))
        splits = store_splits(splitter, Folder(scratch), job.data.shard_size, job.data.limit.identity())
        plan = Planner(job, splits, tuple(map(str, folders))).plan()
        hardware = connected_hardware() or local_hardware()
        yield Prepared(plan, plan_resources(job.compute, *hardware), hardware, splitter)


def _store_dialogues(plan: Plan, folder: Folder) -> None:
    stored = folder.sizes()
    for split in [*plan.splits.values(), *plan.samples.values()]:
        sizes = split.folder.sizes()
        split.folder.copy_to(folder, [s.name for s in split.shards if stored.get(s.name) != sizes[s.name]])


def _execute(ready: Prepared, out: Folder) -> None:
    with ExitStack() as stack:
        stack.enter_context(showing_progress(out / "tensorboard"))
        runner: Runner = InProcess()
        if ready.plan.job.compute.runner == "ray":
            stack.enter_context(embedded(*ready.hardware))
            from offrl.distributed.on_ray import OnRay
            from offrl.distributed.relay import relay

            runner = OnRay(stack.enter_context(relay()), out / "ray")
        try:
            Execution(ready.plan, ready.resources, runner).run()
        except KeyboardInterrupt:
            log.info("Stopping. Finished work is kept, and the same command resumes it")
            raise


def run(source: JobSource, overrides: Sequence[str] = ()) -> dict[str, Any]:
    with prepared(source, overrides) as ready:
        plan, job = ready.plan, ready.plan.job
        out, pending = Folder.at(job.out), [work for work in plan.works if not work.finished()]
        if pending:
            require_training_extra()
            require_model(job.model, "model")
            require_model(plan.encoder.name, "reward.encoder")
        with lease(out):
            log.info("Read %s", describe(ready.splitter.reader.counts))
            for pair, count in ready.splitter.overlap.items():
                log.warning("%s dialogue(s) are in both %s, which flatters every model", f"{count:,}", pair)
            log.info("%d of %d stages are already done", len(plan.works) - len(pending), len(plan.works))
            if not out.has(RUN):
                write_versioned(out, RUN, {})
            out.write("job.yaml", dump_job(job))
            _store_dialogues(plan, out / "dialogues")
            if pending:
                _execute(ready, out)
            from offrl.pipeline.reporting import publish_results

            results = publish_results(plan, out)
        log.info("The report is %s/report.html, and the models are in %s/models", out, out)
        return results
