"""The head that predicts clicks, and the `clicks` folder that stores it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from offrl.core.storage.stage import read_versioned, write_versioned
from offrl.models.metadata import CLICKS
from offrl.models.network import ForwardRequest, Outputs
from offrl.models.tokens.packing import Pack

CODE_WIDTH = 256
_BANK_WIDTH = 1024
_REPLY_WIDTH = 512
_GAIN = 6.0
"""A head starts from nothing, so its outputs move this much faster than a fine-tuning rate would move them."""
_TYPICAL_LOGPROB = 5.0
_MOST_LEVEL = 2.0
_ABOUT = "clicks.json"
_WEIGHTS = "head.safetensors"


class Probe(nn.Module):
    """One hidden layer over standardised states. A few of a trunk's features would otherwise dwarf the others."""

    centre: Tensor
    spread: Tensor

    def __init__(self, size: int, width: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))
        self.inner = nn.Linear(size, width)
        self.outer = nn.Linear(width, outputs)
        for parameter in self.outer.parameters():
            nn.init.zeros_(parameter)

    def standardise_as(self, states: Tensor) -> None:
        spread = states.float().std(0, correction=0)
        self.centre = states.float().mean(0)
        self.spread = spread + 0.1 * spread.mean() + 1e-6

    def forward(self, states: Tensor, dropout: float = 0.0) -> Tensor:
        inputs = F.dropout((states.float() - self.centre) / self.spread, dropout).to(self.inner.weight.dtype)
        outputs: Tensor = self.outer(F.gelu(self.inner(inputs)))
        return outputs


class BankHead(nn.Module):
    """Maps the state before a reply to [turns, replies] log-odds of a click on each bank reply."""

    prior: Tensor

    def __init__(self, size: int, replies: int) -> None:
        super().__init__()
        self.register_buffer("prior", torch.zeros(replies))
        self.turn = Probe(size, _BANK_WIDTH, CODE_WIDTH)
        self.codes = nn.Linear(CODE_WIDTH, replies, bias=False)

    def forward(self, before: Tensor, dropout: float = 0.0) -> Tensor:
        change: Tensor = self.codes(self.turn(before, dropout))
        return self.prior + _GAIN * change.float()


class ClickHead(nn.Module):
    """The bank's head, and one that gives the terms of `reply_logits` from the state at any reply's end."""

    def __init__(self, size: int, replies: int) -> None:
        super().__init__()
        self.bank = BankHead(size, replies)
        self.reply = Probe(size, _REPLY_WIDTH, 2)

    def forward(self, hidden: Tensor, pack: Pack, request: ForwardRequest) -> Outputs:
        before, after = (hidden[pack.state[place]] for place in (pack.first, pack.last))
        return {"bank_logits": self.bank(before), "reply_terms": self.reply(after).float(), "hidden": before.detach()}


def reply_logits(terms: Tensor, logprobs: Tensor) -> Tensor:
    """Log-odds linear in the reply's log-probability. Bounded terms keep the head unsure of unlikely replies."""
    level = _MOST_LEVEL * (terms[:, 0] / _MOST_LEVEL).tanh()
    slope = (terms[:, 1].tanh() / 2).exp()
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
    def write(model: Path, head: dict[str, Tensor], overlap: Tensor, **about: Any) -> None:
        """Stores the head's weights, and the other fields by name."""
        (model / CLICKS).mkdir()
        tensors = {name: value.cpu().contiguous() for name, value in (head | {"overlap": overlap.half()}).items()}
        save_file(tensors, model / CLICKS / _WEIGHTS)
        write_versioned(model / CLICKS, _ABOUT, about)

    @classmethod
    def load(cls, model: Path, device: torch.device) -> "ClickModel":
        about = read_versioned(model / CLICKS, _ABOUT)
        tensors = load_file(model / CLICKS / _WEIGHTS)
        overlap = tensors.pop("overlap").float()
        head = ClickHead(len(tensors["reply.centre"]), len(about["replies"]))
        head.load_state_dict(tensors)
        head.requires_grad_(False).to(device)
        return cls(head, about["replies"], overlap, tuple(about["offsets"]), about["aim"])
