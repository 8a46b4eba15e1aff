"""Training a selector: binary cross-entropy on labels, or Bradley-Terry on preference pairs."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from offrl.data.dialogue import Example
from offrl.models.cross_encoder import CrossEncoder
from offrl.models.metadata import SelectorMetadata
from offrl.models.network import Outputs, part
from offrl.models.tokens.pairs import spoken_before
from offrl.models.tokens.truncation import Strategy
from offrl.training.encoder_task import EncoderGroup, EncoderObjective, PaddedBatch
from offrl.training.objective import Loss, LossInputs
from offrl.training.selector.groups import label_of

_PAIRS_A_TURN = 4


def bradley_terry(winner: Tensor, loser: Tensor) -> Tensor:
    return -F.logsigmoid(winner - loser)


class _Network(nn.Module):
    def __init__(self, model: CrossEncoder, strategy: Strategy) -> None:
        super().__init__()
        self.model = model
        self._strategy = strategy

    def forward(self, batch: PaddedBatch, request: Any) -> Outputs:
        vectors = self.model.vectors([window for pair in batch.samples for window in pair.windows])
        return {"scores": self.model.head(vectors, [len(pair.windows) for pair in batch.samples], self._strategy)}


class SelectorObjective(EncoderObjective):
    """Trains a cross-encoder to tell good replies from bad."""

    def __init__(self, source: str, strategy: Strategy, learns: str, threshold: float | None) -> None:
        """With a click `threshold` it learns from scored candidates and logged ones, and otherwise from groups."""
        self._model = CrossEncoder(source, strategy.length)
        self._metadata = SelectorMetadata(strategy)
        self._model.head.attend.requires_grad_(strategy.kind == "hierarchical" and strategy.pool == "attention")
        self.network = _Network(self._model, strategy)
        self.body = self._model.encoder
        self._pairs = learns == "pairs"
        self._threshold = threshold
        self.centres_scores = self._pairs

    def groups(self, example: Example, epoch: int) -> list[EncoderGroup]:
        groups: list[EncoderGroup] = []
        for turn, found in (example if self._threshold is None else example.with_logged()).by_turn().items():
            # A chat that the agent opens has no context, and the main job must still judge its greeting.
            if self._threshold is None and not spoken_before(example.dialogue.messages, turn):
                continue
            labels = dict.fromkeys((c.text.strip(), label_of(c, self._threshold or 0)) for c in found)
            texts = [text for text, _ in labels]
            pairs = self._model.renderer.pairs(self._metadata.strategy, example.dialogue.messages, turn, texts)
            samples = [replace(pair, label=label) for pair, (_, label) in zip(pairs, labels, strict=True)]
            if self._pairs:
                groups += [[w, x] for w, x in product(samples, samples) if w.label > x.label][:_PAIRS_A_TURN]
            else:
                groups += [[sample] for sample in samples]
        return groups

    def loss(self, inputs: LossInputs) -> Loss:
        logits = inputs.predictions.scores
        if self._pairs:
            chosen = logits[::2]
            rejected = logits[1::2]
            return Loss(bradley_terry(chosen, rejected), {"accuracy": (chosen > rejected).float()})
        labels = logits.new_tensor([sample.label for sample in inputs.pack.samples])
        values = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return Loss(values, {"accuracy": ((logits > 0) == (labels > 0.5)).float()})

    def export(self, weights: dict[str, Tensor], path: Path, mean_score: float) -> None:
        self._model.save(path, part(weights, "model."))
        replace(self._metadata, offset=mean_score).write(path)
