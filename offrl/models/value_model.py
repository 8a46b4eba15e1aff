"""A language model with a head that estimates a conversation's outcome, as stored and as used."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from offrl.corpus.dialogue import RANK_SCORE, VALUE_AFTER, VALUE_BEFORE, Example
from offrl.models.hardware import Hardware, pack_weights
from offrl.models.heads import ValueHead
from offrl.models.language_model import LanguageModel
from offrl.models.metadata import VALUE, ModelMetadata
from offrl.models.network import ForwardRequest, Network
from offrl.tokens.tree import Sample

_HEAD = "head.safetensors"


def save_value_head(path: Path, weights: dict[str, Tensor]) -> None:
    (path / VALUE).mkdir()
    save_file({name: value.cpu() for name, value in weights.items()}, path / VALUE / _HEAD)


class ValueModel:
    """Estimates the outcome, from 0 to 1, just before a reply and just after it."""

    def __init__(self, path: Path, hardware: Hardware) -> None:
        model = LanguageModel.load(path, ModelMetadata.read(path).prompt_format, hardware)
        head = ValueHead(model.hidden_size)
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
        values = (own for pack, outputs in passes for own in pack.by_sample(outputs["values"].sigmoid()))
        found = []
        for example in examples:
            candidates = []
            for candidate, own in zip(example.candidates, values, strict=False):
                measures = {VALUE_BEFORE: own[0], VALUE_AFTER: own[-1], RANK_SCORE: own[-1]}
                candidates.append(replace(candidate, measures=candidate.measures | measures))
            found.append(Example(example.dialogue, tuple(candidates)))
        return found
