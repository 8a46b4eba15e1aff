"""Every private name of Ray's that offrl uses. They are those of Ray 2.61, and the cluster tests run each one."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray._private import ray_constants
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
from ray.experimental.internal_kv import _internal_kv_get, internal_kv_get_gcs_client


def autoscaler_refuses(bundle: dict[str, float], count: int) -> bool:
    """Whether it is known that no node will be started to meet this call of `request_resources`."""
    if not is_autoscaler_v2():
        return _was_started_by_hand()
    reply = GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status(timeout_s=30))
    return any(
        dict(each.request.resources_bundle) == bundle and each.count == count
        for constraint in reply.autoscaling_state.infeasible_cluster_resource_constraints
        for each in constraint.resource_requests
    )


def _was_started_by_hand() -> bool:
    """Detects a cluster started by hand, where the older autoscaler names node types after node ids."""
    status = json.loads(_internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    node_types = (status.get("autoscaler_report") or {}).get("active_nodes", {})
    return bool(node_types) and all(name.startswith("node_") for name in node_types)


def stopper_of(dataset: Any) -> Callable[[], None]:
    """A function that, from any thread, ends the dataset's execution and with it the loop over its batches."""
    create = dataset._create_executor
    executors = []

    def create_and_keep() -> Any:
        executors.append(create())
        return executors[-1]

    def stop() -> None:
        for executor in executors:
            executor.shutdown(force=True)

    dataset._create_executor = create_and_keep
    return stop


@contextmanager
def on_loopback() -> Iterator[None]:
    """Binds Ray to loopback. It reads the variable for this only at import, which may already have happened."""
    before = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
