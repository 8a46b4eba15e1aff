"""`offrl doctor`: whether this machine, or each node of a cluster, can run a job, and how fast."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from offrl.core.config.parts import Compute
from offrl.core.storage.folder import Folder
from offrl.models.devices import DeviceSpec
from offrl.pipeline.ray.startup import is_submitted, require_training_extra
from offrl.pipeline.rehearsal.node_checks import Finding, check_node, tried
from offrl.pipeline.session import Session
from offrl.training.worker_group import WorkerGroup

_COLLECTIVE_BYTES = 64 << 20
_RATE = "collective.txt"


def _time_collective(device: DeviceSpec, scratch: Folder, workers: WorkerGroup) -> None:
    ones = torch.ones(_COLLECTIVE_BYTES // 4, device=device.open().device)
    for _ in range(2):  # the first sets the links up
        began = time.perf_counter()
        torch.distributed.all_reduce(ones)
        assert ones[-1] > 0  # waits for a GPU
    rate = _COLLECTIVE_BYTES / 1e6 / (time.perf_counter() - began)
    if workers.is_first:
        scratch.write(_RATE, f"{device.collective} sums {rate:,.0f} MB a second over {workers.size} worker(s)")


def _line(finding: Finding) -> str:
    return f"  {'FAILED' if finding.failed else 'ok':<8}{finding.name:<20}{finding.text}"


def doctor(store: str | None, compute: Compute, show: Callable[[str], None]) -> bool:
    """Runs every check, and returns whether all passed. On a cluster, every node must see `store`."""
    require_training_extra(["ray"])
    from offrl.pipeline.ray.cluster import joined, on_each_node

    with ExitStack() as stack:
        if is_submitted():
            stack.enter_context(joined(compute.verbose))
        folder = Folder.at(store or stack.enter_context(tempfile.TemporaryDirectory(prefix="offrl-")))
        scratch = folder / f".doctor-{time.time_ns()}"
        stack.callback(scratch.remove, "")
        session = Session.for_compute(compute)
        resources = session.resources
        runner = stack.enter_context(session.runner(scratch, boards=False))

        def collective() -> str:
            runner.train(resources.learner, partial(_time_collective, resources.device, scratch))
            return scratch.read(_RATE).decode()

        nodes = on_each_node(partial(check_node, store=folder), resources.device, 1, compute.wait_minutes)
        for address, findings in nodes:
            show("\n".join([f"Node {address}", *map(_line, findings)]))
        together = tried("collective", collective)
        show(f"All nodes\n{_line(together)}")
    return not together.failed and not any(finding.failed for _, findings in nodes for finding in findings)
