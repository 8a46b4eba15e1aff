"""Training the tracker, with one row for a customer turn and a slot."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from offrl.corpus.dialogue import Example
from offrl.models.card import CARD
from offrl.models.network import Outputs, part
from offrl.storage.stage import stable_seed, write_versioned
from offrl.tokens.packing import padded
from offrl.tokens.tree import Ids
from offrl.tracking.slots import Slot, states_of
from offrl.tracking.tracker import NONE, Tracker
from offrl.training.objective import Totals
from offrl.training.rows import Batch, RowTask, Unit

_NEAR_MISS = 4.0
"""How much likelier an empty slot is to be drawn if the dialogue is about its domain."""


@dataclass(frozen=True)
class _Row:
    question: Ids
    answer: Ids

    @property
    def size(self) -> int:
        return len(self.question)


class _Network(nn.Module):
    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self.t5, self._inputs = tracker.t5, tracker.inputs

    def forward(self, batch: Batch, request: Any) -> Outputs:
        answers = padded([row.answer for row in batch.rows], self.t5.device)
        shifted = self.t5.prepare_decoder_input_ids_from_labels(answers.where(answers >= 0, -100))
        inputs = self._inputs([row.question for row in batch.rows])
        logits = self.t5(**inputs, decoder_input_ids=shifted, use_cache=False).logits
        losses = F.cross_entropy(logits.flatten(0, 1).float(), answers.flatten(), ignore_index=-1, reduction="none")
        return {"loss": losses.view_as(answers).sum(1)}


class TrackerTask(RowTask):
    def __init__(
        self, source: str, slots: tuple[Slot, ...], length: int, rows: int | None, empty: float, seed: int
    ) -> None:
        """Each epoch draws `rows` of a dialogue's rows, of which the share `empty` have no value. None takes all."""
        self._tracker, self._rows, self._empty, self._seed = Tracker(source, slots, length), rows, empty, seed
        self.network, self.body = _Network(self._tracker), self._tracker.t5

    def units(self, example: Example, epoch: int) -> list[Unit]:
        tracker, dialogue = self._tracker, example.dialogue
        states = states_of(dialogue)
        asked = [(t, slot, state.get(slot.name, [NONE])[0]) for t, state in states.items() for slot in tracker.slots]
        if self._rows and len(asked) > self._rows:
            empty = np.array([value == NONE for _, _, value in asked])
            domains = {slot.domain for _, slot, value in asked if value != NONE}
            weights = np.array([_NEAR_MISS if slot.domain in domains else 1 for _, slot, _ in asked])
            for kind, share in ((empty, self._empty), (~empty, 1 - self._empty)):
                weights = np.where(kind, weights * share / max(1, weights[kind].sum()), weights)
            random = np.random.default_rng(stable_seed(self._seed, epoch, dialogue.key))
            asked = [asked[index] for index in random.choice(len(asked), self._rows, False, weights / weights.sum())]
        return [
            [_Row(tracker.question(dialogue.messages[: turn + 1], slot), tracker.ended(value))]
            for turn, slot, value in asked
        ]

    def loss(self, outputs: Outputs, pack: Any, totals: Totals) -> dict[str, Tensor]:
        return outputs

    def export(self, weights: dict[str, Tensor], path: Path) -> None:
        self.body.save_pretrained(path, state_dict=part(weights, "t5."))
        self._tracker.tokenizer.save_pretrained(path)
        write_versioned(path, CARD, {"method": "tracker"})
