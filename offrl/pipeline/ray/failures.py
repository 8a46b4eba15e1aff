"""Telling a lost process or node, after which a stage resumes, from a fault that would only happen again."""

import re
import traceback
from collections.abc import Sequence
from typing import Any

import ray

from offrl.core.errors import MetricUnavailable, PackTooBig, UserError, WorkerError, storage_fault
from offrl.pipeline.runner import Lost

DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.ActorUnschedulableError,
)
ACTOR_MEMORY = "compute.actors or data.shard_size"
"""The settings to lower when an actor runs out of memory."""
_FOR_THE_DRIVER = UserError | WorkerError | PackTooBig | MetricUnavailable
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exited|Connection was likely closed", re.IGNORECASE
)
"""What Gloo, NCCL and torch's store say when the other end has died."""
_TRAIN_DEATHS = re.compile(r"WorkerHealthCheck|WorkerGroupStartupFailed|ActorDied|NodeDied|Preemption")
"""Ray Train wraps what it caught, and keeps only its text."""
_KILLED = re.compile(r"SIGKILL|OOM|OutOfMemory|out of memory|low on memory")
_NODE = re.compile(r"(?:\bip: |node_ip='|\bIP: )([\da-f.:]+[\da-f])")
_LONGEST_CAUSE = 400


def reported(error: Exception, who: str) -> Exception:
    """Turns a worker's error into the one that its driver should raise. `who` names the worker's role."""
    if isinstance(error, _FOR_THE_DRIVER | Lost):
        return error
    where = f"{who} on node {ray.util.get_node_ip_address()}"
    if isinstance(error, DEATHS):
        return lost("An actor", ACTOR_MEMORY, error)
    if not isinstance(error, OSError) and _PEER_GONE.search(str(error)):
        return Lost("A worker", f"{where} reports {_cause(error)}")
    if isinstance(error, OSError):
        return storage_fault(OSError(f"{where}: {error}"))
    return WorkerError(f"{where} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


def raised(result: Any) -> Any:
    """Returns a worker's result, or raises it if it is an error."""
    if isinstance(result, Exception):
        raise result
    return result


def _cause(fault: BaseException) -> str:
    return " ".join(f"{type(fault).__name__}: {fault}".split())[:_LONGEST_CAUSE]


def lost(who: str, memory_settings: str, fault: BaseException) -> Lost:
    """Describes a death. Memory is blamed only for a process that was killed while its node lived."""
    node = _NODE.search(str(fault))
    subject = f"{who} on node {node[1]}" if node else who
    was_killed = _KILLED.search(f"{type(fault).__name__} {fault}") and "node has died" not in str(fault)
    return Lost(subject, _cause(fault), memory_settings if was_killed else None)


def first_cause(faults: Sequence[BaseException]) -> BaseException:
    """Picks the root cause among a process group's faults, since one worker's fault makes the others fail."""
    for fault in faults:
        if isinstance(fault, _FOR_THE_DRIVER):
            return fault
    for fault in faults:
        if isinstance(fault, DEATHS) or _TRAIN_DEATHS.search(f"{type(fault).__name__} {fault!r}"):
            return lost("A worker", "compute.pack_tokens or compute.workers", fault)
    return storage_fault(faults[0]) if isinstance(faults[0], OSError) else faults[0]
