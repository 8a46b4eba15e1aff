"""`offrl run --dry-run`: what a run would do."""

from collections.abc import Collection, Hashable, Sequence

from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import RUN
from offrl.data.reading import describe
from offrl.evaluation.turns import RESULTS, read_run
from offrl.pipeline.graph import Stage
from offrl.pipeline.job import Job, Regeneration, Selection
from offrl.pipeline.job_file import load_job
from offrl.pipeline.recipes.generate import describe_regeneration
from offrl.pipeline.recipes.search import SearchPlan
from offrl.pipeline.recipes.sweep import chosen_job, points_of
from offrl.pipeline.recipes.train import TrainPlan
from offrl.pipeline.run import JobSource, Plan, module_folders, planned, stages_to_redo
from offrl.pipeline.scheduler import schedule
from offrl.pipeline.session import Session
from offrl.pipeline.stages.ingest import Data


def _setup_lines(data: Data, session: Session) -> list[str]:
    resources = session.resources
    return [
        f"read: {describe(data.counts)}",
        *(f"{name}: {s.dialogues:,} dialogues, {s.turns:,} agent turns" for name, s in data.splits.items()),
        f"training: {resources.learner}, ZeRO {resources.zero}",
        f"generation: {resources.generating}, engine {resources.engine.name}; scoring: {resources.pool}",
    ]


def _stage_lines(plan: Plan, session: Session, redone: Collection[str], known: Collection[Hashable]) -> list[str]:
    """A line for each stage, less the `known` identities of those that will be done by then."""
    renewed: set[Stage] = set()
    for stage in plan.graph.stages:
        if stage.key in redone or not renewed.isdisjoint(stage.needs):
            renewed.add(stage)
    ordered = (stage for group in schedule(plan.graph.stages, session.resources) for stage in group)
    return [
        f"{'reuse' if stage.finished() and stage not in renewed else 'run':<6}{stage.title}"
        for stage in ordered
        if stage.identity not in known
    ]


def _without_unmade_folders(job: Job | Selection) -> Job | Selection:
    return job.model_copy(update={"reuse": tuple(home for home in job.reuse if Folder.at(home).has(RUN))})


def describe_job(source: JobSource, overrides: Sequence[str] = (), redo: Sequence[str] = ()) -> str:
    """Lists what a run would do. A job that asks for more than this machine has is planned for a cluster."""
    job = load_job(source, overrides)
    if isinstance(job, Regeneration):
        return describe_regeneration(job, module_folders(source), Session.supposed(job))
    points = points_of(job)
    folders = module_folders(source)
    homes = [Folder.at(point.job.out) for point in points]
    if points and all(home.has(RESULTS) for home in homes):  # the sweep has chosen
        job = chosen_job(job, [(point, read_run(home)[0]) for point, home in zip(points, homes, strict=True)])
    with planned(job, folders) as (data, plan, session):
        lines = _setup_lines(data, session) + _stage_lines(plan, session, stages_to_redo(plan, redo), ())
        known = {stage.identity for stage in plan.graph.stages}
        if isinstance(plan, TrainPlan) and plan.job.search:
            lines.append("\nbefore those, the search on dev; the best settings then run on every seed:")
            trials = [s for s in SearchPlan(plan.job, data, folders).every_stage() if "-trial" in s.title]
            lines += [f"{'reuse' if stage.finished() else 'run':<6}{stage.title}" for stage in trials]
    for point in points:
        with planned(_without_unmade_folders(point.job), folders) as (_, plan, session):
            lines.append(f"\nwith {point.name}:")
            lines += _stage_lines(plan, session, (), known) or ["nothing more"]
            known |= {stage.identity for stage in plan.graph.stages}
    return "\n".join(lines)
