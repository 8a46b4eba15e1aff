"""Running a job: check everything, take the lease, run what is not yet stored, and report."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from offrl.core.config.section import suggestion
from offrl.core.errors import MetricUnavailable, UserError, storage_fault
from offrl.core.storage.folder import Folder
from offrl.core.storage.lease import lease
from offrl.core.storage.run_file import PLAN, RunFile, Usage
from offrl.core.storage.stage import write_versioned
from offrl.data.splits import cleaning_of
from offrl.evaluation.metrics.catalogue import NAMES
from offrl.evaluation.schema import Results
from offrl.pipeline import preflight
from offrl.pipeline.graph import Stage
from offrl.pipeline.job import AnyJob, Job, Regeneration, Selection
from offrl.pipeline.job_file import JOB, dump_job, load_job
from offrl.pipeline.leftovers import leftovers
from offrl.pipeline.ray.startup import announce_accepted, is_submitted, require_training_extra
from offrl.pipeline.recipes.generate import run_regeneration
from offrl.pipeline.recipes.search import SearchPlan
from offrl.pipeline.recipes.select import SelectPlan
from offrl.pipeline.recipes.sweep import Point, chosen_job, points_of, summarise_sweep
from offrl.pipeline.recipes.train import TrainPlan
from offrl.pipeline.runner import Runner
from offrl.pipeline.scheduler import run_stages
from offrl.pipeline.session import Session, trusting
from offrl.pipeline.sizing import idle_workers, learners_to_size_for, sized
from offrl.pipeline.stages.ingest import Data, forgotten_by, ingest
from offrl.pipeline.stages.read_ahead import ReadAhead, readers_of
from offrl.pipeline.stages.read_chats import parts_to_stream

log = logging.getLogger(__name__)
JobSource = str | os.PathLike[str] | Mapping[str, Any]
Plan = TrainPlan | SelectPlan


def run(source: JobSource, overrides: Sequence[str] = (), redo: Sequence[str] = ()) -> dict[str, Any]:
    return run_job(load_job(source, overrides), module_folders(source), redo)


def run_job(job: AnyJob, folders: tuple[str, ...], redo: Sequence[str] = ()) -> dict[str, Any]:
    """`folders` may hold the modules of reward functions. `redo` names models to train again."""
    with trusting(job), ExitStack() as stack:
        if is_submitted():
            from offrl.pipeline.ray.cluster import joined

            stack.enter_context(joined(job.compute.verbose))
            preflight.check_cluster(job)
        try:
            if not isinstance(job, Regeneration):
                return dict(_run_experiment(job, folders, redo))
            if redo:
                raise UserError("--redo names a model to train again, and this job trains none. Choose a new `out`.")
            return run_regeneration(job, folders)
        except OSError as error:
            raise storage_fault(error) from error


def _run_experiment(job: Job | Selection, folders: tuple[str, ...], redo: Sequence[str] = ()) -> Results:
    out = Folder.at(job.out)
    points = points_of(job)
    with ExitStack() as stack:
        data, plan, session = stack.enter_context(planned(job, folders, Session.of, in_parallel=True))
        search = SearchPlan(plan.job, data, folders) if isinstance(plan, TrainPlan) and plan.job.search else None
        has_work = stages_to_redo(plan, redo) or not plan.graph.finished()
        missing = preflight.check_models(job, data, plan) if has_work else {}
        stack.enter_context(lease(out))
        announce_accepted()
        _begin_run(plan.job, data, learners_to_size_for(job, session.resources))
        found = [(point, _run_experiment(point.job, folders)) for point in points]
        if found:
            data, plan, session = stack.enter_context(planned(chosen_job(job, found), folders, Session.of, True))
        working = stack.enter_context(ExitStack())
        runner = cache(lambda: working.enter_context(session.runner(out)))  # Ray starts only if there is work
        if search:
            tuned, trials = search.run(partial(_run_stages, plan, data, session, runner))
            plan = make_plan(tuned, data, folders, {})
        _mark_to_redo(out, stages_to_redo(plan, redo))
        plan = execute(plan.job, data, folders, missing, session, runner)
        working.close()

        from offrl.pipeline.report import report

        results, write = report(plan, data)
        if search:
            results["search"] = trials
        if found:
            results["sweep"] = summarise_sweep(job, results["verdict"]["metric"], found)
        write(results)
        _finish_run(plan, data, points, search.stages if search else ())
    for warning in results["warnings"]:
        log.warning("%s", warning)
    log.info("The report is %s/report.html, and the models are in %s/models", out, out)
    return results


def make_plan(job: Job | Selection, data: Data, folders: tuple[str, ...], missing: dict[str, str]) -> Plan:
    """`missing` says why each metric that cannot run cannot."""
    return SelectPlan(job, data) if isinstance(job, Selection) else TrainPlan(job, data, folders, missing)


@contextmanager
def planned(
    job: Job | Selection,
    folders: tuple[str, ...],
    session_of: Callable[[AnyJob], Session] = Session.supposed,
    in_parallel: bool = False,
) -> Iterator[tuple[Data, Plan, Session]]:
    """Reads the chats, and plans the stages for the session's devices. It writes nothing to the run folder.

    With `in_parallel`, large chats are read on Ray. Otherwise it needs neither Ray nor a model.
    """
    preflight.check_folders(job)
    session = cache(lambda: session_of(job))  # after the reading if it can be, so that bad chats start no nodes
    read = _read_ahead(job, session) if in_parallel and job.compute.runner == "ray" else None
    with ingest(job, folders, read) as data:
        resources = session().resources
        plan = make_plan(sized(job, learners_to_size_for(job, resources)), data, folders, {})
        for warning in idle_workers(plan.graph.stages, data, resources):
            log.warning("%s", warning)
        yield data, plan, session()


def _read_ahead(job: Job | Selection, session: Callable[[], Session]) -> ReadAhead | None:
    parts = parts_to_stream(job, lambda: session().resources.readers.workers)
    if not parts:
        return None
    require_training_extra(["ray"])
    with session().runner(Folder.at(job.out), boards=False) as runner:
        return ReadAhead(job.data, cleaning_of(job), parts, readers_of(parts, session().resources.readers), runner)


def _run_stages(
    plan: Plan, data: Data, session: Session, runner: Callable[[], Runner], stages: Sequence[Stage]
) -> None:
    """Runs those of `stages` that are not stored."""
    plan.graph.revisions.record()
    data.store()
    write_versioned(Folder.at(plan.job.out), PLAN, {"stages": [stage.outline() for stage in stages]})
    done = sum(stage.finished() for stage in stages)
    log.info("%d of %d stages are already done", done, len(stages))
    if done < len(stages):
        run_stages(stages, session.resources, runner())


def execute(
    job: Job | Selection,
    data: Data,
    folders: tuple[str, ...],
    missing: dict[str, str],
    session: Session,
    runner: Callable[[], Runner],
) -> Plan:
    """Runs every stage that is not stored. Returns the plan that it ended with."""
    while True:
        plan = make_plan(job, data, folders, missing)
        try:
            _run_stages(plan, data, session, runner, plan.graph.stages)
            return plan
        except MetricUnavailable as error:
            log.warning("%s is missing: %s", NAMES[error.metric], error.reason)
            missing = missing | {error.metric: error.reason}


def stages_to_redo(plan: Plan, labels: Sequence[str]) -> list[str]:
    """The keys of those models' stages. One that is unfinished is left to resume."""
    trained = plan.trained()
    keys = []
    for label in labels:
        stages = [stage for name, stage in trained.items() if label in (name, name.split(".")[0])]  # every seed
        if not stages:
            raise UserError(f"--redo: the job has no model `{label}`. {suggestion(label, list(trained))}")
        keys += [stage.key for stage in stages if stage.finished()]
    return keys


def _begin_run(job: Job | Selection, data: Data, sized_for: int) -> None:
    out = Folder.at(job.out)
    data.log_reading()
    run_file = RunFile.read(out)
    run_file.usage = None
    run_file.sized_for = sized_for
    run_file.forgotten = sorted(forgotten_by(job))
    run_file.write(out)
    out.write(JOB, dump_job(job))


def _mark_to_redo(out: Folder, keys: Sequence[str]) -> None:
    run_file = RunFile.read(out)
    for key in keys:
        run_file.redo(key)
    run_file.write(out)


def _finish_run(plan: Plan, data: Data, points: Sequence[Point], searched: Sequence[Stage]) -> None:
    out = Folder.at(plan.job.out)
    run_file = RunFile.read(out)
    run_file.usage = Usage(
        stages=[stage.key for stage in (*plan.graph.stages, *searched)],
        train=data.shard_names("train"),
        held_out=data.shard_names("dev") + data.shard_names("test"),
        models=list(plan.trained()),
        untrained=[label for label, stage in plan.trained().items() if stage.spec.settings is None],
        points=[point.job.out.rpartition("/")[2] for point in points],
        dev=data.shard_names("dev"),
    )
    run_file.write(out)
    unused = leftovers(out)
    if any("dialogues/" in leftover.path for leftover in unused):
        log.warning(
            "%s still holds chats as an earlier job read and cleaned them, and any models trained on those. To remove "
            "them: offrl prune %s",
            out,
            out,
        )
    elif unused:
        log.info(
            "This job no longer uses %d MB, which `offrl prune %s` removes", sum(e.size for e in unused) / 1e6, out
        )


def module_folders(source: JobSource) -> tuple[str, ...]:
    if isinstance(source, Mapping):
        return (str(Path.cwd()),)
    return str(Path.cwd()), str(Path(source).resolve().parent)
