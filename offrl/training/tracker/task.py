"""Training the tracker, with one row for a customer turn and a prompt."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from offrl.core.storage.stage import stable_seed, write_versioned
from offrl.data.dialogue import Example
from offrl.models.metadata import METADATA
from offrl.models.network import Outputs, part
from offrl.models.tokens.packing import padded
from offrl.models.tokens.tree import Ids
from offrl.training.encoder_task import EncoderGroup, EncoderObjective, PaddedBatch
from offrl.training.objective import Loss, LossInputs
from offrl.training.tracker.asking import Asking
from offrl.training.tracker.slots import states_of
from offrl.training.tracker.tracker import Tracker


@dataclass(frozen=True)
class _Question:
    question: Ids
    answer: Ids

    @property
    def size(self) -> int:
        return len(self.question)


class _Network(nn.Module):
    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self.t5 = tracker.t5
        self._inputs = tracker.inputs

    def forward(self, batch: PaddedBatch, request: Any) -> Outputs:
        answers = padded([sample.answer for sample in batch.samples], self.t5.device)
        shifted = self.t5.prepare_decoder_input_ids_from_labels(answers.where(answers >= 0, -100))
        inputs = self._inputs([sample.question for sample in batch.samples])
        logits = self.t5(**inputs, decoder_input_ids=shifted, use_cache=False).logits
        losses = F.cross_entropy(logits.flatten(0, 1).float(), answers.flatten(), ignore_index=-1, reduction="none")
        return {"scores": -losses.view_as(answers).sum(1)}


class TrackerObjective(EncoderObjective):
    """Trains a sequence-to-sequence model to state slot values."""

    def __init__(self, source: str, asking: Asking, length: int, rows: int | None, empty: float, seed: int) -> None:
        """Each epoch draws `rows` of a dialogue's rows, of which the share `empty` have no value. None takes all."""
        self._tracker = Tracker(source, asking, length)
        self._rows = rows
        self._empty = empty
        self._seed = seed
        self.network = _Network(self._tracker)
        self.body = self._tracker.t5

    def groups(self, example: Example, epoch: int) -> list[EncoderGroup]:
        tracker = self._tracker
        dialogue = example.dialogue
        states = states_of(dialogue)
        asking = tracker.asking
        asked = [(t, *pair) for t in states for pair in zip(asking.prompts, asking.answers(states[t]), strict=True)]
        if self._rows and len(asked) > self._rows:
            weights = asking.weights(list(states.values()), self._empty)
            random = np.random.default_rng(stable_seed(self._seed, epoch, dialogue.key))
            asked = [asked[index] for index in random.choice(len(asked), self._rows, False, weights / weights.sum())]
        return [
            [_Question(tracker.question(dialogue.messages[: turn + 1], prompt), tracker.ended(value))]
            for turn, prompt, value in asked
        ]

    def loss(self, inputs: LossInputs) -> Loss:
        return Loss(-inputs.predictions.scores)

    def export(self, weights: dict[str, Tensor], path: Path, mean_score: float) -> None:
        self.body.save_pretrained(path, state_dict=part(weights, "t5."))
        self._tracker.tokenizer.save_pretrained(path)
        write_versioned(path, METADATA, {"method": "tracker"})
