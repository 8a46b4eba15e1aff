"""Running a graph's unfinished stages in order of need, with as few start-ups of actors and workers as it can."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from functools import partial

from offrl.core.storage.stage import MANIFEST, POINTER
from offrl.pipeline.graph import Stage
from offrl.pipeline.resources import ResourcePlan
from offrl.pipeline.runner import Runner, with_retries


def schedule(stages: Sequence[Stage], resources: ResourcePlan) -> list[list[Stage]]:
    """Groups of stages that run together, in order. `stages` has each one after all that it needs.

    Each runs as late as it can, so that, for example, every model's held-out replies are scored by one pool.
    """
    steps_to_end: dict[Stage, int] = defaultdict(int)
    for stage in reversed(stages):
        for need in stage.needs:
            steps_to_end[need] = max(steps_to_end[need], steps_to_end[stage] + 1)
    groups: dict[Hashable, list[Stage]] = defaultdict(list)
    for stage in sorted(stages, key=lambda stage: -steps_to_end[stage]):
        groups[steps_to_end[stage], type(stage), stage.role(resources)].append(stage)
    return list(groups.values())


def _progress(stages: Sequence[Stage]) -> Hashable:
    """A value that changes with every finished shard and checkpoint, but not with a failed attempt."""
    folders = [stage.store.folder for stage in stages]
    pointers = [folder.read(POINTER) for folder in folders if folder.has(POINTER)]
    files = [name for folder in folders for name in folder.sizes() if name.endswith((".parquet", MANIFEST))]
    return (*pointers, *files)


def run_stages(stages: Sequence[Stage], resources: ResourcePlan, runner: Runner) -> None:
    groups = deque(schedule(stages, resources))
    while groups:
        pending = [stage for stage in groups.popleft() if not stage.finished()]
        if not pending:
            continue
        if groups:
            runner.warm_up(resources.pool)
        while groups:
            following = [stage for stage in groups[0] if not stage.finished()]
            if not all(stage.can_follow(pending, resources) for stage in following):
                break
            pending += following
            groups.popleft()
        with_retries(partial(type(pending[0]).run, pending, resources, runner), partial(_progress, pending))
