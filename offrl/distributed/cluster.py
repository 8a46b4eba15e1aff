"""The cluster as a submitted job's driver sees it: what it can supply, and whether its nodes can do the job."""

import json
import logging
import os
import shutil
import signal
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from offrl.config.parts import Compute
from offrl.distributed.resources import NodeGroup, Supply, supply_of
from offrl.distributed.startup import JOB_SETTINGS, SUBMISSION, keeping_handler
from offrl.errors import UserError
from offrl.storage.folder import Folder

log = logging.getLogger(__name__)
_PINNED = ("offrl", "torch", "transformers", "deepspeed")
_UNLIMITED = 100_000


@contextmanager
def joined() -> Iterator[None]:
    with patch.dict(os.environ, JOB_SETTINGS | os.environ), ExitStack() as stack:
        if SUBMISSION in os.environ:  # nodes on one host each delete and unpack the shipped folder anew
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="offrl-"))
            os.chdir(shutil.copytree(Path.cwd(), Path(scratch, "job")))
        stack.callback(ray.shutdown)
        with keeping_handler(signal.SIGTERM):
            ray.init(log_to_driver=False, logging_level=logging.ERROR)
        yield


def _workers() -> list[dict[str, Any]]:
    """A head with no CPUs runs only the driver."""
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


def _group(resources: dict[str, float], count: int) -> NodeGroup:
    # An embedded Ray offers more CPUs than it has cores.
    return NodeGroup(int(resources.get("cores", resources["CPU"])), int(resources.get("GPU", 0)), count)


def cluster_supply(compute: Compute) -> Supply:
    alive = [_group(node["Resources"], 1) for node in _workers()]
    scaling = ray._private.state.state.get_cluster_config()  # only the autoscaler's own record has its limits
    groups = [
        _group(dict(group.resources), group.max_count if group.max_count >= 0 else _UNLIMITED)
        for group in (scaling.node_group_configs if scaling else ())
        if group.resources.get("CPU") and group.max_count
    ]
    return supply_of(compute, alive, groups)


def _look(files: dict[str, tuple[Folder, str]]) -> tuple[str, dict[str, str], dict[str, str]]:
    """This node's address and versions, and why it cannot read some of the files."""
    faults = {}
    for key, (folder, name) in files.items():
        try:
            folder.read(name)
        except (OSError, UserError) as error:
            faults[key] = "" if isinstance(error, FileNotFoundError) else f" ({error})"
    return ray.util.get_node_ip_address(), {name: version(name) for name in _PINNED}, faults


def check_client() -> None:
    """That the driver has the offrl, and if need be the disk, of the machine that submitted the job."""
    client = json.loads(os.environ.get(SUBMISSION, "{}"))
    if client.get("version", version("offrl")) != version("offrl"):
        raise UserError(f"The cluster has offrl {version('offrl')}, and you have {client['version']}. Match them.")
    if client.get("witness") and not Path(client["witness"]).exists():
        raise UserError(
            f"{client['relative']} is a path on your machine, which the cluster cannot see. Give a URI such as "
            "s3://bucket/folder, or an absolute path that every node has."
        )


def check_nodes(out: Folder, models: dict[str, tuple[Folder, str]]) -> None:
    """Every node must have the driver's versions, and see `out` and the files in `models`, which go by job key."""
    probe, is_new = f".probe-{uuid.uuid4().hex}", not out.has("")
    out.write(probe, "")
    try:
        files, look = {"out": (out, probe), **models}, ray.remote(_look)
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in _workers()]
        if not places:
            log.info("Waiting for the autoscaler to start a node")
        asked = [look.options(num_cpus=0, scheduling_strategy=place).remote(files) for place in places]
        head, ours, faults = _look(files)
        for address, theirs, unseen in [(head, ours, faults), *ray.get(asked or [look.remote(files)])]:
            for name in (name for name in _PINNED if ours[name] != theirs[name]):
                raise UserError(f"Node {address} has {name} {theirs[name]}, and the head has {ours[name]}.")
            for key, reason in unseen.items():
                raise UserError(
                    f"{key}: node {address} cannot see {files[key][0]}{reason}. Give a URI such as s3://bucket/folder, "
                    "or a path on a file system that every node shares."
                )
    except ray.exceptions.RayTaskError as error:
        raise UserError(f"A node cannot run offrl: {str(error).strip().splitlines()[-1]}") from error
    finally:
        out.remove("" if is_new and out.children() == [probe] else probe)
