"""The head that predicts clicks, and the `clicks` folder that stores it."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from offrl.models.metadata import CLICKS
from offrl.models.network import ForwardRequest, Outputs
from offrl.storage.stage import read_versioned, write_versioned
from offrl.tokens.packing import Pack

CODE_WIDTH = 256
_WIDTH = 512
_GAIN = 3.0
"""The head starts from nothing, so its outputs move this much faster than a fine-tuning rate would move them."""
_TYPICAL_LOGPROB = 5.0
_MOST_LEVEL = 3.0
_ABOUT = "clicks.json"
_WEIGHTS = "head.safetensors"


def _layers(size: int, outputs: int) -> nn.Module:
    last = nn.Linear(_WIDTH, outputs)
    for parameter in last.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(nn.Linear(size, _WIDTH), nn.GELU(), last)


class ClickHead(nn.Module):
    """Log-odds of a click: for the whole bank from the state before a reply, and for any reply from that at its end."""

    centre: Tensor
    spread: Tensor
    prior: Tensor

    def __init__(self, size: int, replies: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(2, size))
        self.register_buffer("spread", torch.ones(2, size))
        self.register_buffer("prior", torch.zeros(replies))
        self.turn = _layers(size, CODE_WIDTH)
        self.codes = nn.Linear(CODE_WIDTH, replies, bias=False)
        self.reply = _layers(size, 2)

    def _standardised(self, hidden: Tensor, kind: int) -> Tensor:
        return ((hidden.float() - self.centre[kind]) / self.spread[kind]).to(self.codes.weight.dtype)

    def of_bank(self, before: Tensor) -> Tensor:
        """[turns, replies]"""
        change: Tensor = self.codes(self.turn(self._standardised(before, 0)))
        return self.prior + _GAIN * change.float()

    def of_replies(self, after: Tensor) -> Tensor:
        """[replies, 2] for `reply_logits`."""
        terms: Tensor = self.reply(self._standardised(after, 1))
        return terms.float()

    def forward(self, hidden: Tensor, pack: Pack, request: ForwardRequest) -> Outputs:
        before, after = (hidden[pack.state[place]] for place in (pack.first, pack.last))
        return {"bank_logits": self.of_bank(before), "reply_terms": self.of_replies(after)}


def reply_logits(terms: Tensor, logprobs: Tensor) -> Tensor:
    """A line in the reply's log-probability. The head's say is bounded, so it cannot be sure of an unlikely reply."""
    level = _MOST_LEVEL * (terms[:, 0] / _MOST_LEVEL).tanh()
    slope = terms[:, 1].tanh().exp()
    return level + slope * logprobs / _TYPICAL_LOGPROB - 1


@dataclass(frozen=True)
class ClickModel:
    """A trained head with its bank."""

    head: ClickHead
    replies: list[str]
    overlap: Tensor
    offsets: tuple[float, float]
    """Fitted on dev, and added to the log-odds of the bank's replies and of any other."""
    aim: str

    @staticmethod
    def write(
        model: Path,
        head: dict[str, Tensor],
        replies: list[str],
        overlap: Tensor,
        offsets: tuple[float, float],
        aim: str,
    ) -> None:
        (model / CLICKS).mkdir()
        tensors = {name: value.cpu().contiguous() for name, value in (head | {"overlap": overlap.half()}).items()}
        save_file(tensors, model / CLICKS / _WEIGHTS)
        write_versioned(model / CLICKS, _ABOUT, {"replies": replies, "offsets": list(offsets), "aim": aim})

    @classmethod
    def load(cls, model: Path, device: torch.device) -> "ClickModel | None":
        """None for a model that predicts no clicks."""
        if not (model / CLICKS).is_dir():
            return None
        about = read_versioned(model / CLICKS, _ABOUT)
        tensors = load_file(model / CLICKS / _WEIGHTS)
        overlap = tensors.pop("overlap").float()
        head = ClickHead(tensors["centre"].shape[1], len(about["replies"]))
        head.load_state_dict(tensors)
        return cls(
            head.requires_grad_(False).to(device), about["replies"], overlap, tuple(about["offsets"]), about["aim"]
        )
