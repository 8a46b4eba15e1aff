"""Where a job's work will run: in this process, on an embedded Ray, or on the cluster that it was submitted to."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from offrl.config.job import AnyJob
from offrl.distributed.resources import Resources, Supply, local_supply, plan_resources
from offrl.distributed.runner import InProcess, Runner
from offrl.distributed.startup import embedded, is_connected
from offrl.errors import UserError
from offrl.pipeline.display import showing_progress
from offrl.storage.folder import Folder

log = logging.getLogger(__name__)


def check_apart(job: AnyJob) -> None:
    out, path = Folder.at(job.out), job.data.path
    if path and not path.startswith(("http://", "https://")) and f"{out}/".startswith(f"{Folder.at(path)}/"):
        raise UserError(f"out: {out} lies inside data.path, where its files would be read as chats. Choose another.")


@dataclass(frozen=True)
class Session:
    on_ray: bool
    supply: Supply
    resources: Resources

    @classmethod
    def of(cls, job: AnyJob) -> "Session":
        on_ray = job.compute.runner == "ray"
        if on_ray and is_connected():
            from offrl.distributed.autoscaling import cluster_supply

            supply = cluster_supply(job.compute)
        else:
            supply = local_supply(job.compute)
        resources = plan_resources(job.compute, supply, job.task == "generate")
        return cls(on_ray, supply, resources)

    @classmethod
    def supposed(cls, job: AnyJob) -> "Session":
        wanted = job.compute.gpus or 0
        if wanted <= local_supply(job.compute).gpus:
            return cls.of(job)
        log.warning("compute.gpus asks for %d GPU(s), which this machine lacks. The plan supposes a cluster", wanted)
        supply = Supply((8,) * wanted, wanted, supposed=True)
        return cls(True, supply, plan_resources(job.compute, supply, job.task == "generate"))

    @contextmanager
    def runner(self, out: Folder, boards: bool = True) -> Iterator[Runner]:
        compute, device = self.resources.compute, self.resources.device
        if not (self.on_ray and is_connected()):  # a cluster's GPUs are on its other nodes
            device.check("This machine")
        with ExitStack() as stack:
            stack.enter_context(showing_progress(out / "tensorboard" if boards else None))
            runner: Runner = InProcess()
            if self.on_ray:
                stack.enter_context(embedded(sum(self.supply.cores), self.supply.gpus, compute.verbose))
                from offrl.distributed.on_ray import OnRay
                from offrl.distributed.relay import relay

                runner = OnRay(stack.enter_context(relay()), out / "ray", device, compute)
            try:
                yield runner
            except KeyboardInterrupt:
                log.info("Stopping. Finished work is kept, and the same command resumes it")
                raise
