"""A language model with a head that estimates a conversation's outcome, as stored and as used."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from offrl.corpus.dialogue import RANK_SCORE, VALUE_AFTER, VALUE_BEFORE, Example
from offrl.models.hardware import Hardware, pack_weights
from offrl.models.heads import ValueHead
from offrl.models.language_model import LanguageModel
from offrl.models.metadata import VALUE, ModelMetadata
from offrl.models.network import ForwardRequest, Network, Outputs
from offrl.tokens.packing import Pack
from offrl.tokens.tree import Sample

_GAIN = 80
_HEAD = "head.safetensors"


def save_value_head(path: Path, weights: dict[str, Tensor]) -> None:
    (path / VALUE).mkdir()
    save_file({name: value.cpu() for name, value in weights.items()}, path / VALUE / _HEAD)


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


class ValueModel:
    """Estimates the outcome, from 0 to 1, just before a reply and just after it."""

    def __init__(self, path: Path, hardware: Hardware) -> None:
        model = LanguageModel.load(path, ModelMetadata.read(path).prompt_format, hardware)
        head = OutcomeHead(model.hidden_size)
        head.load_state_dict(load_file(path / VALUE / _HEAD))
        self._renderer = model.renderer
        self._network = Network(model.lm, model.flat, head.to(hardware.device, hardware.dtype))
        if not model.flat:
            pack_weights(model.lm.base_model)

    def _samples(self, example: Example) -> list[Sample]:
        contexts = self._renderer.contexts(example.dialogue.messages, example.dialogue.grounding)
        return [self._renderer.fitted(contexts[candidate.turn], candidate) for candidate in example.candidates]

    def valued(self, examples: Sequence[Example]) -> list[Example]:
        """Each candidate gets both values. The second is also its rank score."""
        passes = self._network.over(list(map(self._samples, examples)), ForwardRequest(logprobs=False))
        pairs = (torch.stack(values_around(pack, outputs["values"]), 1) for pack, outputs in passes)
        values = (own for part in pairs for own in part.sigmoid().tolist())
        found = []
        for example in examples:
            candidates = []
            for candidate, (before, after) in zip(example.candidates, values, strict=False):
                measures = {VALUE_BEFORE: before, VALUE_AFTER: after, RANK_SCORE: after}
                candidates.append(replace(candidate, measures=candidate.measures | measures))
            found.append(Example(example.dialogue, tuple(candidates)))
        return found
