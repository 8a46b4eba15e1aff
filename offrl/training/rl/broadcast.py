"""Weights sent from the first learner to every generator by a collective: NCCL between GPUs, and otherwise Gloo."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from offrl.models.lora import Merge
from offrl.training.rl.weight_sync import TensorUpdate

_BUCKET_BYTES = 1 << 28
"""The most that a broadcast takes of a GPU."""


class Channel:
    """A process group apart from the learners' and from vLLM's. The first learner is its rank 0."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        self._device = device
        self._sends = rank == 0
        self._group: Any
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._group = dist.ProcessGroupNCCL(store, rank, size, options)
        else:
            self._group = dist.ProcessGroupGloo(store, rank, size, timeout)

    def carry(self, raw: torch.Tensor) -> None:
        """Sends these bytes of host memory, or on a generator fills them."""
        for part in raw.split(_BUCKET_BYTES):
            bucket = part.to(self._device) if self._sends else torch.empty_like(part, device=self._device)
            self._group.broadcast(bucket, 0).wait()
            if not self._sends:
                part.copy_(bucket)


class Meeting(Protocol):
    """Where a channel's members find each other."""

    def join(self, rank: int, device: torch.device) -> Channel:
        """Joins the channel, and waits for all other members."""


@dataclass(frozen=True)
class BroadcastUpdate:
    """What a generator must know to receive a `TensorUpdate` over its channel."""

    layout: dict[str, tuple[int, torch.dtype, torch.Size]]
    merges: Sequence[Merge]

    @classmethod
    def announcing(cls, update: TensorUpdate) -> "BroadcastUpdate":
        layout = {name: (raw.nbytes, kind, shape) for name, (raw, kind, shape) in update.tensors.items()}
        return cls(layout, update.merges)

    def received(self, channel: Channel) -> TensorUpdate:
        tensors = {}
        for name, (size, kind, shape) in self.layout.items():
            raw = torch.empty(size, dtype=torch.uint8)
            channel.carry(raw)
            tensors[name] = raw.numpy(), kind, shape
        return TensorUpdate(tensors, self.merges)


def send(update: TensorUpdate, channel: Channel) -> None:
    for raw, _, _ in update.tensors.values():
        channel.carry(torch.from_numpy(raw))
