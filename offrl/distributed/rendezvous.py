"""A torch process group for Ray Train whose store listens on the node's own address. Torch's listens on all of them."""

import os
import socket
import tempfile
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig

_listening: list[socket.socket] = []


def _listen() -> tuple[str, int]:
    host = ray.util.get_node_ip_address()
    _listening.append(socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET))
    return host, _listening[-1].getsockname()[1]


def _join(host: str, port: int, file: str | None, backend: str, timeout: timedelta) -> None:
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": context.get_local_rank()}
    place |= {"LOCAL_WORLD_SIZE": context.get_local_world_size(), "MASTER_ADDR": host, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})  # DeepSpeed reads these
    store: dist.Store
    if file:
        store = dist.FileStore(file, size)
    else:
        descriptor = _listening.pop().detach() if rank == 0 else None
        store = dist.TCPStore(host, port, size, rank == 0, timeout, master_listen_fd=descriptor)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def check_collective(on_gpu: bool) -> None:
    """The job's own group waits a day, so a network that drops traffic is looked for with a short timeout."""
    if dist.get_world_size() > 1:
        group = dist.new_group(timeout=timedelta(minutes=5))
        ones = torch.ones(1 << 18, device="cuda" if on_gpu else "cpu")
        dist.all_reduce(ones, group=group)
        assert ones[-1] == dist.get_world_size()
        dist.destroy_process_group(group)


class _Backend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, workers: Any, config: TorchConfig) -> None:
        # A TCP store looks its own address up in the DNS, which a job on one machine must not do.
        file = f"{tempfile.gettempdir()}/offrl-{uuid.uuid4().hex}" if len(ray.nodes()) == 1 else None
        host, port = ("127.0.0.1", 0) if file else workers.execute_single(0, _listen)
        timeout = timedelta(seconds=config.timeout_s)
        workers.execute(_join, host=host, port=port, file=file, backend=config.backend, timeout=timeout)


@dataclass
class BoundTorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _Backend
