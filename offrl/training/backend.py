"""The optimiser's settings, the back end protocol, and the plain torch back end."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from offrl.models.hardware import Hardware
from offrl.models.network import ForwardRequest, Outputs
from offrl.models.tokens.packing import Pack

PORTABLE = "optimiser-{}.safetensors"
"""One worker's file of a checkpoint that any number of workers, at any ZeRO stage, can load."""


@dataclass(frozen=True)
class Optimisation:
    """AdamW, its learning-rate schedule and gradient clipping."""

    lr: float
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    schedule: str = "constant"
    warmup: float = 0.0
    clip: float = 1.0

    def rate(self, before: float, after: float) -> float:
        """The learning rate of the step that takes training from the share `before` to the share `after`."""
        decay = {"cosine": (1 + math.cos(math.pi * before)) / 2, "linear": 1 - before, "constant": 1}[self.schedule]
        return self.lr * decay * (min(1, after / self.warmup) if self.warmup else 1)

    def optimiser(self, network: nn.Module) -> torch.optim.Optimizer:
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, self.lr, self.betas, weight_decay=self.weight_decay, fused=True)


class Backend(Protocol):
    """What runs a network's passes and updates: plain PyTorch, or DeepSpeed."""

    def forward(self, pack: Pack, request: ForwardRequest) -> Outputs: ...

    def backward(self, loss: Tensor) -> None:
        """Adds to the gradients, which sum over calls and over workers."""

    def step(self, rate: float) -> Tensor | float:
        """Clip, update and clear. Returns the gradient's norm."""

    def discard(self) -> bool:
        """Forget a step that failed part-way. False if that cannot be done without starting again."""

    def gathered(self, parameters: Iterable[nn.Parameter]) -> AbstractContextManager[Any]: ...

    def master(self, parameter: nn.Parameter) -> Tensor | None:
        """The whole fp32 weight that the optimiser updates, if the parameter is only a rounded copy of it."""

    def save(self, path: Path) -> None: ...

    def load(self, path: Path) -> None: ...

    def close(self) -> None:
        """Let go of memory, for the next method in the same process."""


class TorchBackend:
    """Trains in one process."""

    def __init__(self, network: nn.Module, settings: Optimisation, hardware: Hardware) -> None:
        self._network = network
        self._settings = settings
        self._hardware = hardware
        self._optimiser = settings.optimiser(network)

    def forward(self, pack: Pack, request: ForwardRequest) -> Outputs:
        with torch.autocast(self._hardware.device.type, torch.bfloat16, self._hardware.dtype == torch.bfloat16):
            outputs: Outputs = self._network(pack, request)
        return outputs

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, rate: float) -> Tensor | float:
        (group,) = self._optimiser.param_groups
        norm = nn.utils.clip_grad_norm_(group["params"], self._settings.clip)
        group["lr"] = rate
        self._optimiser.step()
        self._optimiser.zero_grad()
        return norm

    def discard(self) -> bool:
        self._optimiser.zero_grad()
        return True

    def gathered(self, parameters: Iterable[nn.Parameter]) -> AbstractContextManager[Any]:
        return nullcontext()

    def master(self, parameter: nn.Parameter) -> Tensor | None:
        return None

    def save(self, path: Path) -> None:
        torch.save([self._network.state_dict(), self._optimiser.state_dict()], path / "torch.pt")

    def load(self, path: Path) -> None:
        weights, optimiser = torch.load(path / "torch.pt", map_location="cpu")
        self._network.load_state_dict(weights)
        self._optimiser.load_state_dict(optimiser)

    def close(self) -> None:
        self._optimiser.state.clear()
