"""ILQL's trained critic, as stored in a model's `critic` folder."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from offrl.models.hardware import Hardware
from offrl.models.heads import CriticHeads
from offrl.models.language_model import LanguageModel
from offrl.models.metadata import CRITIC, CRITIC_HEADS
from offrl.models.tokens.prompt_format import PromptFormat


@dataclass(frozen=True)
class Critic:
    """ILQL's own transformer and heads."""

    model: LanguageModel
    heads: CriticHeads
    """Its Q heads are the Polyak targets."""

    @classmethod
    def load(cls, path: Path, prompt_format: PromptFormat, hardware: Hardware) -> "Critic":
        model = LanguageModel.load(path / CRITIC, prompt_format, hardware)
        heads = CriticHeads(model.hidden_size, model.vocabulary)
        heads.load_state_dict(load_file(path / CRITIC / CRITIC_HEADS))
        return cls(model, heads.to(hardware.device, hardware.dtype))

    def q(self, hidden: Tensor) -> Tensor:
        """[M, V] the smaller of the twin values for every next token."""
        first, second = self.heads.twins
        return torch.minimum(first.every_action(hidden), second.every_action(hidden))
