"""The head that estimates a conversation's outcome, and the folder that stores it."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from offrl.models.heads import ValueHead
from offrl.models.metadata import VALUE
from offrl.models.network import ForwardRequest, Outputs
from offrl.models.tokens.packing import Pack

_GAIN = 80
VALUE_HEAD = "head.safetensors"


def save_value_head(path: Path, weights: dict[str, Tensor]) -> None:
    (path / VALUE).mkdir()
    save_file({name: value.cpu() for name, value in weights.items()}, path / VALUE / VALUE_HEAD)


class OutcomeHead(ValueHead):
    """Log-odds of a good outcome. If the head learnt no faster than the trunk, the trunk would collapse to one axis."""

    def forward(self, hidden: Tensor, pack: Pack, request: ForwardRequest) -> Outputs:
        return {"values": super().forward(hidden, pack, request)["values"] * _GAIN / hidden.shape[1] ** 0.5}


def values_around(pack: Pack, values: Tensor) -> tuple[Tensor, Tensor]:
    """The log-odds before each reply and after it, from the head's output at each state.

    The second is a mean over the reply. Its last state alone mostly says that the reply is about to end.
    """
    before = values[pack.first]
    within = (~pack.first).float()
    counts = pack.sample_sums(within)
    return before, torch.where(counts > 0, pack.sample_sums(values * within) / counts.clamp(min=1), before)
