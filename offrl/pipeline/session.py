"""Where a job's work will run: in this process, on an embedded Ray, or on the cluster that it was submitted to."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from offrl.core.config.parts import Compute
from offrl.core.environment import environment
from offrl.core.storage.folder import Folder
from offrl.models.hub import REMOTE_CODE
from offrl.pipeline.display import showing_progress
from offrl.pipeline.job import AnyJob, Job
from offrl.pipeline.metric_stores import metric_stores
from offrl.pipeline.ray.startup import embedded, is_connected
from offrl.pipeline.resources import ClusterResources, ResourcePlan, local_resources, plan_resources, with_lanes
from offrl.pipeline.runner import InProcess, Runner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    """The runner that a job will use, and the resources that it has there."""

    on_ray: bool
    cluster: ClusterResources
    resources: ResourcePlan

    @classmethod
    def of(cls, job: AnyJob) -> "Session":
        session = cls.for_compute(job.compute, job.task == "generate")
        if isinstance(job, Job) and job.search:
            return replace(session, resources=with_lanes(session.resources, session.cluster, job.search.parallel))
        return session

    @classmethod
    def for_compute(cls, compute: Compute, regenerates: bool = False) -> "Session":
        on_ray = compute.runner == "ray"
        if on_ray and is_connected():
            from offrl.pipeline.ray.autoscaling import cluster_resources

            cluster = cluster_resources(compute)
        else:
            cluster = local_resources(compute)
        return cls(on_ray, cluster, plan_resources(compute, cluster, regenerates))

    @classmethod
    def supposed(cls, job: AnyJob) -> "Session":
        wanted = job.compute.gpus or 0
        if wanted <= local_resources(job.compute).gpus:
            return cls.of(job)
        log.warning("compute.gpus asks for %d GPU(s), which this machine lacks. The plan supposes a cluster", wanted)
        cluster = ClusterResources.supposing(wanted)
        return cls(True, cluster, plan_resources(job.compute, cluster, job.task == "generate"))

    @contextmanager
    def runner(self, out: Folder, boards: bool = True) -> Iterator[Runner]:
        compute = self.resources.compute
        device = self.resources.device
        if not (self.on_ray and is_connected()):  # a cluster's GPUs are on its other nodes
            device.check("This machine")
        with ExitStack() as stack:
            stores = stack.enter_context(metric_stores(out, compute.metrics)) if boards else []
            stack.enter_context(showing_progress(stores, out if boards else None))
            runner: Runner = InProcess()
            if self.on_ray:
                has_room_to_idle = not is_connected() and not device.holds_gpu
                stack.enter_context(embedded(sum(self.cluster.cores), self.cluster.gpus, compute.verbose))
                from offrl.pipeline.ray.on_ray import OnRay
                from offrl.pipeline.ray.relay import relay

                on_ray = OnRay(stack.enter_context(relay()), out / "ray", device, compute, has_room_to_idle)
                runner = stack.enter_context(closing(on_ray))
            elif InProcess.owns_process:
                from offrl.models.hardware import tune_process

                tune_process(self.resources.learner.threads)
            try:
                yield runner
            except KeyboardInterrupt:
                log.info("Stopping. Finished work is kept, and the same command resumes it")
                raise


def trusting(job: AnyJob) -> AbstractContextManager[None]:
    """Lets this process run a model's own code, if the job allows that."""
    return environment({REMOTE_CODE: "1"} if job.compute.remote_code else {})
