"""Torch process groups on Ray whose stores listen on the node's own address. Torch's listens on all of them."""

import os
import socket
import tempfile
import uuid
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain
from typing import TYPE_CHECKING, Any

import psutil
import ray
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig

from offrl.core.errors import UserError
from offrl.models.devices import DeviceSpec
from offrl.training.worker_group import WorkerGroup

if TYPE_CHECKING:
    from offrl.training.rl.broadcast import Channel

_CONTROL_TIMEOUT = timedelta(hours=24)
"""The other workers wait for a message while the first collects a whole round."""
_CHECK_TIMEOUT = timedelta(minutes=5)
_listening: list[socket.socket] = []


def _listen() -> tuple[str, int]:
    host = ray.util.get_node_ip_address()
    _listening.append(socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET))
    return host, _listening[-1].getsockname()[1]


def _interface_of(address: str) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            return name
    return None


def _own_gpu() -> int | None:
    """This worker's GPU's index among the visible ones, which are all of the group's on its node, sorted as text."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    held = [str(gpu) for gpu in ray.get_gpu_ids()]
    return visible.index(held[0]) if held else None


@dataclass(frozen=True)
class RayMeeting:
    """Where a process group's members find each other. The process that called it is rank 0."""

    size: int
    timeout: timedelta
    host: str = "127.0.0.1"
    port: int = 0
    file: str | None = None

    @classmethod
    def called(cls, size: int, timeout: timedelta) -> "RayMeeting":
        # A TCP store looks its own address up in the DNS, which a job on one machine must not do.
        if len(ray.nodes()) == 1:
            return cls(size, timeout, file=f"{tempfile.gettempdir()}/offrl-{uuid.uuid4().hex}")
        return cls(size, timeout, *_listen())

    def store(self, rank: int) -> dist.Store:
        # Gloo would use the address of the host's name, which in a container is often a loopback one.
        if interface := _interface_of(ray.util.get_node_ip_address()):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if self.file:
            return dist.FileStore(self.file, self.size)
        descriptor = _listening.pop().detach() if rank == 0 else None
        return dist.TCPStore(self.host, self.port, self.size, rank == 0, self.timeout, master_listen_fd=descriptor)

    def join(self, rank: int, device: torch.device) -> "Channel":
        from offrl.training.rl.broadcast import Channel

        return Channel(self.store(rank), rank, self.size, device, self.timeout)


def _join(meeting: RayMeeting, backend: str) -> None:
    context = ray.train.get_context()
    rank = context.get_world_rank()
    gpu = _own_gpu()
    for_deepspeed = {
        "RANK": rank,
        "WORLD_SIZE": meeting.size,
        "LOCAL_RANK": context.get_local_rank() if gpu is None else gpu,  # it takes this for the GPU's index
        "LOCAL_WORLD_SIZE": context.get_local_world_size(),
        "MASTER_ADDR": meeting.host,
        "MASTER_PORT": meeting.port,
    }
    os.environ.update({name: str(value) for name, value in for_deepspeed.items()})
    store = meeting.store(rank)
    # DeepSpeed gives its own groups no timeout, so they take these.
    dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = meeting.timeout
    dist.init_process_group(backend, store=store, rank=rank, world_size=meeting.size, timeout=meeting.timeout)


def checked_group(device: DeviceSpec) -> WorkerGroup:
    """The workers' group, once each has a GPU to itself and the collective has carried a megabyte."""
    group = WorkerGroup(dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT))
    node = ray.get_runtime_context().get_node_id()
    held = group.gather([(node, ray.util.get_node_ip_address(), gpu) for gpu in ray.get_gpu_ids()])
    for (_, address, gpu), count in Counter(chain.from_iterable(held)).items():
        if count > 1:
            raise UserError(
                f"Ray put {count} training workers on GPU {gpu} of node {address}, which NCCL refuses. "
                "Another job may hold part of a GPU. Wait for it, or set compute.layout=separate."
            )
    if group.size > 1:
        short = dist.new_group(timeout=_CHECK_TIMEOUT)  # a network that drops traffic should show soon
        ones = torch.ones(1 << 18, device=device.open().device)
        dist.all_reduce(ones, group=short)
        assert ones[-1] == group.size
        dist.destroy_process_group(short)
    return group


class _Backend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, workers: Any, config: TorchConfig) -> None:
        meeting = workers.execute_single(0, RayMeeting.called, len(workers), timedelta(seconds=config.timeout_s))
        workers.execute(_join, meeting=meeting, backend=config.backend)


@dataclass
class BoundTorchConfig(TorchConfig):
    """Ray Train's set-up of torch.distributed, listening on the node's own address only."""

    @property
    def backend_cls(self) -> type:
        return _Backend
