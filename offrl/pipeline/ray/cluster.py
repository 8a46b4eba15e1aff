"""The cluster as a submitted job's driver sees it: joining it, and checking that its nodes can do the job."""

import json
import logging
import os
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from offrl.core.config.parts import Compute
from offrl.core.environment import WORKER_HOOK, environment, restore_encoded
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.models.devices import DeviceSpec
from offrl.pipeline.ray.autoscaling import worker_nodes
from offrl.pipeline.ray.startup import SUBMISSION, job_settings, keeping_handler, logging_options
from offrl.pipeline.ray.waiting import Wait

log = logging.getLogger(__name__)
T = TypeVar("T")
_PINNED = ("offrl", "torch", "transformers", "deepspeed")
_SLIVER_OF_A_GPU = 0.001
"""Enough for Ray to show a task one."""
Files = dict[str, tuple[Folder, str]]
"""A folder and the name of a file in it, by the job key that names the folder."""


@contextmanager
def joined(verbose: bool) -> Iterator[None]:
    restore_encoded()
    with environment(job_settings(verbose)), ExitStack() as stack:
        if SUBMISSION in os.environ:  # nodes on one host each delete and unpack the shipped folder anew
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="offrl-"))
            os.chdir(shutil.copytree(Path.cwd(), Path(scratch, "job")))
        runtime_env = dict(WORKER_HOOK) if SUBMISSION in os.environ else None  # a user's own job may have a hook
        stack.callback(ray.shutdown)
        with keeping_handler(signal.SIGTERM):
            ray.init(runtime_env=runtime_env, **logging_options(verbose))
        yield


def check_client() -> None:
    """Checks that the driver has the submitter's version of offrl, and its disk if the job needs that."""
    client = json.loads(os.environ.get(SUBMISSION, "{}"))
    if client.get("version", version("offrl")) != version("offrl"):
        raise UserError(f"The cluster has offrl {version('offrl')}, and you have {client['version']}. Match them.")
    if client.get("witness") and not Path(client["witness"]).exists():
        raise UserError(
            f"{client['relative']} is a path on your machine, which the cluster cannot see. Give a URI such as "
            "s3://bucket/folder, or an absolute path that every node has."
        )


@dataclass(frozen=True)
class _NodeReport:
    """What a node has installed, and the first reason why it could not work."""

    address: str
    versions: dict[str, str]
    fault: str | None


def _version(package: str) -> str:
    with suppress(PackageNotFoundError):
        return version(package)
    return "not installed"


def _inspect_node(files: Files, packages: tuple[str, ...], device: DeviceSpec) -> _NodeReport:
    address = ray.util.get_node_ip_address()
    fault = None
    try:
        for key, (folder, name) in files.items():
            _check_readable(key, folder, name, address)
        device.check(f"Node {address}")
    except UserError as error:
        fault = str(error)
    return _NodeReport(address, {package: _version(package) for package in packages}, fault)


def _check_readable(key: str, folder: Folder, name: str, address: str) -> None:
    try:
        folder.read(name)
    except (OSError, UserError) as error:
        reason = "" if isinstance(error, FileNotFoundError) else f" ({error})"
        raise UserError(
            f"{key}: node {address} cannot see {folder}{reason}. Give a URI such as s3://bucket/folder, "
            "or a path on a file system that every node shares."
        ) from error


def on_each_node(
    check: Callable[[DeviceSpec], T], device: DeviceSpec, gpus: float, minutes: float
) -> list[tuple[str, T]]:
    """Runs `check` on each worker node, holding `gpus` where there are any. Returns addresses and results."""
    nodes = worker_nodes()
    asked = []
    for node in nodes:
        opens_gpu = device.uses_cuda and bool(node["Resources"].get("GPU"))
        # One call ends the process, or it would keep its CUDA context.
        task = ray.remote(max_calls=1)(lambda own: check(own)).options(
            num_cpus=0,
            num_gpus=gpus if opens_gpu else 0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True),
        )
        asked.append(task.remote(device if opens_gpu else DeviceSpec(device.precision)))
    try:
        found = Wait("each node to check its files and a GPU that no other job holds", minutes).get(asked)
    except (ray.exceptions.RayTaskError, ray.exceptions.WorkerCrashedError) as error:
        raise UserError(f"A node cannot run offrl: {str(error).strip().splitlines()[-1]}") from error
    return [(node["NodeManagerAddress"], result) for node, result in zip(nodes, found, strict=True)]


def check_nodes(out: Folder, models: Files, device: DeviceSpec, compute: Compute) -> None:
    """Checks that every node has the driver's versions, sees `out` and `models`, and can open its GPU."""
    packages = _PINNED if compute.engine == "tree" or not device.holds_gpu else (*_PINNED, "vllm")
    with out.probe() as probe:
        inspect = partial(_inspect_node, {"out": (out, probe), **models}, packages)
        head = inspect(DeviceSpec())
        if head.fault:
            raise UserError(head.fault)
        reports = on_each_node(inspect, device, _SLIVER_OF_A_GPU, compute.wait_minutes)
    for _, node in reports:
        for package, theirs in node.versions.items():
            # A head without GPUs may have the CPU build of the same release.
            if theirs.split("+")[0] != head.versions[package].split("+")[0]:
                raise UserError(
                    f"Node {node.address} has {package} {theirs}, and the head has {head.versions[package]}."
                )
        if node.fault:
            raise UserError(node.fault)
