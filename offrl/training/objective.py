"""What the training loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from offrl.models.network import Outputs, Request
from offrl.models.output_layer import Columns
from offrl.tokens.packing import Pack, Turn, pack, partition

Totals = dict[str, float]
Gathered = Callable[[Iterable[nn.Parameter]], AbstractContextManager[Any]]
"""Makes parameters whole for a while; ZeRO-3 otherwise keeps only a slice of each."""


class Objective(ABC):
    def partition(self, dialogues: Sequence[list[Turn]], budget: int) -> list[list[Turn]]:
        return partition(dialogues, budget)

    def pack(self, turns: Sequence[Turn], device: torch.device) -> Any:
        """What the network takes. It has the `turns`, and a `size` in tokens."""
        return pack(turns, device)

    def totals(self, turns: Sequence[Turn]) -> Totals:
        """Numbers to sum over all workers before a step. The loss is divided by `units`."""
        return {"units": sum(len(row.reply) for turn in turns for row in turn)}

    def request(self, pack: Pack, columns: Columns | None) -> Request:
        return Request(columns=columns)

    @abstractmethod
    def loss(self, outputs: Outputs, pack: Pack, totals: Totals) -> dict[str, Tensor]:
        """`loss` and anything worth logging, with one value for each unit."""

    def after_step(self, gathered: Gathered) -> None:
        return

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold beside the weights and the optimiser."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        return
