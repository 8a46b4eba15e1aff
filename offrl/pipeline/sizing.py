"""Defaults that follow a job's devices, and what to say when its own settings would leave some idle."""

from collections.abc import Iterator, Sequence

from offrl.core.config.training import OnPolicy
from offrl.core.storage.folder import Folder
from offrl.core.storage.run_file import RunFile
from offrl.core.storage.stage import RUN
from offrl.pipeline.graph import Stage
from offrl.pipeline.job import Job, Regeneration, Selection
from offrl.pipeline.job_file import varied
from offrl.pipeline.resources import ResourcePlan
from offrl.pipeline.stages.ingest import Data
from offrl.pipeline.stages.train import TrainStage

_GPU_SHARD = 256
_ROUNDS_OF_CALLS = 8


def learners_to_size_for(job: Job | Selection, resources: ResourcePlan) -> int:
    """The worker count that batches are sized for. A run keeps its first, as batches affect results."""
    for home in map(Folder.at, (job.out, *job.reuse)):
        if home.has(RUN):
            return RunFile.read(home).sized_for
    return resources.learner.workers if resources.learner.gpus else 1


def sized(job: Job | Selection, learners: int) -> Job | Selection:
    """The job with each size that it left out rounded up, so that every learner gets as many dialogues."""
    changes = {
        f"{path}.{key}": -(-getattr(section, key) // learners) * learners
        for path, section, key in job.sizes_left_out()
        if getattr(section, key) % learners
    }
    return varied(job, changes, "") if changes else job


def with_shards_sized(job: Regeneration, resources: ResourcePlan) -> Regeneration:
    """Enlarges the default shard for a GPU or an endpoint, to keep it busy. The dataset's rows do not change."""
    if not any(job.sizes_left_out()):
        return job
    if job.endpoint:  # calls run short as each shard ends
        size = max(job.data.shard_size, _ROUNDS_OF_CALLS * job.endpoint.concurrency)
        return varied(job, {"data.shard_size": size}, "")
    return varied(job, {"data.shard_size": _GPU_SHARD}, "") if resources.device.holds_gpu else job


def idle_workers(stages: Sequence[Stage], data: Data, resources: ResourcePlan) -> Iterator[str]:
    """A warning for each setting that leaves workers without work."""
    for stage in stages:
        if isinstance(stage, TrainStage) and stage.spec.settings and not stage.finished():
            settings = stage.spec.settings
            workers = (resources.loop_learner if stage.spec.rollouts else resources.learner).workers
            limits = {"`batch`": settings.batch, "data": sum(shard.size for shard in stage.spec.train)}
            if isinstance(settings, OnPolicy):
                limits["`dialogues`"] = settings.dialogues
            cause, size = min(limits.items(), key=lambda limit: limit[1])
            if size < workers:
                yield (
                    f"{stage.title}: its {cause} gives a step {size} dialogue(s), so {workers - size} of {workers} "
                    f"training workers would idle. Raise it, or set compute.workers={size}"
                )
    shards = len(data.splits["train"].shards)
    actors = resources.pool.workers
    if resources.pool.gpus and shards < actors and not all(stage.finished() for stage in stages):
        yield (
            f"The training chats fill {shards} shard(s), so {actors - shards} of {actors} GPUs would idle while "
            "replies are generated and scored. Lower data.shard_size, or compute.gpus"
        )
