"""Training a selector: binary cross-entropy on labels, or Bradley-Terry on preference pairs."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from offrl.corpus.dialogue import Example
from offrl.models.card import SelectorCard
from offrl.models.cross_encoder import CrossEncoder
from offrl.models.network import Outputs, part
from offrl.selection.groups import label_of
from offrl.tokens.pairs import spoken_before
from offrl.tokens.truncation import Strategy
from offrl.training.dataset import Dataset
from offrl.training.learner import Learner
from offrl.training.objective import Totals
from offrl.training.rows import Batch, RowTask, Unit

_PAIRS_A_TURN = 4
_CENTRING_SHARDS = 8


def bradley_terry(winner: Tensor, loser: Tensor) -> Tensor:
    return -F.logsigmoid(winner - loser)


class _Network(nn.Module):
    def __init__(self, model: CrossEncoder, strategy: Strategy) -> None:
        super().__init__()
        self.model, self._strategy = model, strategy

    def forward(self, batch: Batch, request: Any) -> Outputs:
        vectors = self.model.vectors([window for pair in batch.rows for window in pair.windows])
        return {"logits": self.model.head(vectors, [len(pair.windows) for pair in batch.rows], self._strategy)}


class SelectorTask(RowTask):
    def __init__(self, source: str, strategy: Strategy, learns: str, threshold: float | None) -> None:
        """With a click `threshold` it learns from scored candidates and logged ones, and otherwise from groups."""
        self._model, self._card = CrossEncoder(source, strategy.length), SelectorCard(strategy)
        self._model.head.attend.requires_grad_(strategy.kind == "hierarchical" and strategy.pool == "attention")
        self.network, self.body = _Network(self._model, strategy), self._model.encoder
        self._pairs, self._threshold = learns == "pairs", threshold

    def units(self, example: Example, epoch: int) -> list[Unit]:
        units: list[Unit] = []
        for turn, found in (example if self._threshold is None else example.with_logged()).by_turn().items():
            # A chat that the agent opens has no context, and the main job must still judge its greeting.
            if self._threshold is None and not spoken_before(example.dialogue.messages, turn):
                continue
            labels = dict.fromkeys((c.text.strip(), label_of(c, self._threshold or 0)) for c in found)
            texts = [text for text, _ in labels]
            pairs = self._model.renderer.pairs(self._card.strategy, example.dialogue.messages, turn, texts)
            rows = [replace(pair, label=label) for pair, (_, label) in zip(pairs, labels, strict=True)]
            if self._pairs:
                units += [[w, x] for w, x in product(rows, rows) if w.label > x.label][:_PAIRS_A_TURN]
            else:
                units += [[row] for row in rows]
        return units

    def loss(self, outputs: Outputs, pack: Any, totals: Totals) -> dict[str, Tensor]:
        logits = outputs["logits"]
        if self._pairs:
            return {"loss": bradley_terry(logits[::2], logits[1::2]), "accuracy": (logits[::2] > logits[1::2]).float()}
        labels = logits.new_tensor([row.label for row in pack.rows])
        loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return {"loss": loss, "accuracy": ((logits > 0) == (labels > 0.5)).float()}

    def review(self, learner: Learner, train: Dataset, dev: Dataset) -> dict[str, float]:
        if not self._pairs:
            return {}
        sample = replace(train, sizes=train.sizes[:_CENTRING_SHARDS])
        mine = torch.cat([torch.empty(0), *(outputs["logits"].cpu() for _, outputs in learner.infer(sample))])
        logits = [logit for each in learner.group.gather(mine.tolist()) for logit in each]
        self._card = replace(self._card, offset=fmean(logits or [0]))
        return {"mean_logit": self._card.offset}

    def export(self, weights: dict[str, Tensor], path: Path) -> None:
        self._model.save(path, part(weights, "model."))
        self._card.write(path)
