"""Getting a job's nodes started before it is planned. Open-source Ray does not publish an autoscaler's limits."""

import logging
import time
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources

from offrl.core.config.parts import Compute
from offrl.core.errors import UserError
from offrl.pipeline.ray.ray_internals import autoscaler_refuses
from offrl.pipeline.ray.waiting import Wait
from offrl.pipeline.resources import ClusterResources

log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0


def worker_nodes() -> list[dict[str, Any]]:
    """The live nodes that have CPUs. A head with none runs only the driver."""
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


def _total(resource: str) -> int:
    return int(sum(node["Resources"].get(resource, 0) for node in worker_nodes()))


def _grow_to(resource: str, count: int, minutes: float) -> bool:
    """Asks the autoscaler for `count` of a resource, and waits. Returns False if it refuses."""
    if _total(resource) >= count:
        return True
    bundle = {resource: 1.0}
    wait = Wait(f"the cluster to have {count} {resource}(s)", minutes)
    log.info(
        "Asking the cluster for %d %s(s), for up to %g minutes; %d are up", count, resource, minutes, _total(resource)
    )
    try:
        while _total(resource) < count:
            # A cluster keeps one request, which another job's may have replaced.
            request_resources(bundles=[bundle] * count)
            time.sleep(_POLL_SECONDS)
            if autoscaler_refuses(bundle, count):
                return False
            wait.what = f"the cluster to have {count} {resource}(s), of which {_total(resource)} are up"
            wait.check()
    finally:
        request_resources(bundles=[])  # a request outlives its job, and would keep the nodes for ever
    return True


def await_nodes(compute: Compute) -> None:
    """Waits for the job's nodes. Later, a stage's pending workers make the autoscaler replace lost ones."""
    processes = max(compute.workers or 1, (compute.actors or 1) + (compute.scorers or 0))
    if compute.gpus:
        if not _grow_to("GPU", compute.gpus, compute.wait_minutes):
            raise UserError(
                f"compute.gpus asks for {compute.gpus} GPU(s), but there are {_total('GPU')}, and no autoscaler can "
                "start that many. Leave it out to use what exists."
            )
        return
    if compute.gpus is None and (_total("GPU") or not worker_nodes()):
        _grow_to("GPU", processes, compute.wait_minutes)
        if _total("GPU"):
            return
    elif compute.gpus is None:
        log.info("No GPU is up, so the job uses CPUs. Set compute.gpus to have an autoscaler start some")
    _grow_to("CPU", processes, compute.wait_minutes)  # if it cannot, the resource plan says what is lacking
    if not worker_nodes():
        raise UserError("The cluster has no node with CPUs, and no autoscaler that could start one.")


def cluster_resources(compute: Compute) -> ClusterResources:
    await_nodes(compute)
    nodes = [node["Resources"] for node in worker_nodes()]
    if compute.gpus != 0 and any(node.get("GPU") for node in nodes):
        nodes = [node for node in nodes if node.get("GPU")]
    # An embedded Ray offers more CPUs than it has cores.
    cores = tuple(int(node.get("cores", node["CPU"])) for node in nodes)
    return ClusterResources(cores, int(sum(node.get("GPU", 0) for node in nodes)))
