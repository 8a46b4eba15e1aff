"""Running a job: check everything, do what is not done, and report."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from offrl.config.job import AnyJob, Job, Regeneration, Selection
from offrl.config.loading import dump_job, load_job
from offrl.corpus.reading import describe
from offrl.distributed.startup import announce_accepted, is_submitted, require_training_extra
from offrl.errors import Unavailable, storage_fault
from offrl.models.sources import folder_of
from offrl.pipeline.execution import Execution
from offrl.pipeline.preparing import JobSource, Prepared, module_folders, prepared
from offrl.pipeline.regeneration import Regenerator
from offrl.pipeline.session import Session
from offrl.pipeline.stages import Stages, identity_of
from offrl.pipeline.sweeping import points_of, summarise_sweep
from offrl.storage.folder import Folder
from offrl.storage.lease import lease
from offrl.storage.stage import RUN, write_versioned

log = logging.getLogger(__name__)


def _store_dialogues(plan: Stages, folder: Folder) -> None:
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
            while not ready.plan.finished():
                try:
                    Execution(ready.plan, ready.session.resources, runner).run()
                    return
                except Unavailable as error:
                    ready.go_without(error.args[1], str(error))


def _train(job: Job | Selection, folders: tuple[str, ...]) -> dict[str, Any]:
    points, out = points_of(job), Folder.at(job.out)
    with prepared(job, folders) as ready:
        ready.require_models()
        with lease(out):
            announce_accepted()
            execute(ready)
            from offrl.evaluation.report import write_report
            from offrl.pipeline.reporting import gather_results

            results, turns = gather_results(ready.plan, ready.splitter.reader.counts)
            write_report(out, results, turns)
            if points:
                results["sweep"] = summarise_sweep(
                    job, results["verdict"]["metric"], [(point, _train(point.job, folders)) for point in points]
                )
                write_report(out, results, turns)
    for warning in results["warnings"]:
        log.warning("%s", warning)
    log.info("The report is %s/report.html, and the models are in %s/models", out, out)
    return results


def _check_cluster(job: AnyJob) -> None:
    """Before the chats are read, which may take long."""
    from offrl.distributed.cluster import check_client, check_nodes

    check_client()
    device = Session.of(job).resources.device
    named = {"model": job.model} | ({} if isinstance(job, Selection) else {"reward.encoder": job.reward.encoder})
    files = {key: (folder, "config.json") for key, name in named.items() if (folder := folder_of(name))}
    files |= {f"reuse.{n}": (Folder.at(other), RUN) for n, other in enumerate(getattr(job, "reuse", ()))}
    check_nodes(Folder.at(job.out), files, device, job.compute)


def run(source: JobSource, overrides: Sequence[str] = ()) -> dict[str, Any]:
    return run_job(load_job(source, overrides), module_folders(source))


def run_job(job: AnyJob, folders: tuple[str, ...]) -> dict[str, Any]:
    with ExitStack() as stack:
        if is_submitted():
            from offrl.distributed.cluster import joined

            stack.enter_context(joined(job.compute.verbose))
            _check_cluster(job)
        try:
            if not isinstance(job, Regeneration):
                return _train(job, folders)
            require_training_extra()
            return Regenerator(job).run(Session.of(job))
        except OSError as error:
            raise storage_fault(error) from error


def describe_job(source: JobSource, overrides: Sequence[str] = ()) -> str:
    """What a run would do. A job that asks for more than this machine has is taken to be meant for a cluster."""
    job = load_job(source, overrides)
    if isinstance(job, Regeneration):
        return Regenerator(job).describe(Session.supposed(job))
    points, folders = points_of(job), module_folders(source)
    with prepared(job, folders, supposing=True) as ready:
        lines, known = [ready.describe()], set(map(identity_of, ready.plan.works))
    for point in points:
        existing = tuple(home for home in point.job.reuse if Folder.at(home).has(RUN))
        with prepared(point.job.model_copy(update={"reuse": existing}), folders, supposing=True) as ready:
            lines += [f"\nwith {point.name}:", *(ready.stages(known) or ["nothing more"])]
            known |= set(map(identity_of, ready.plan.works))
    return "\n".join(lines)
