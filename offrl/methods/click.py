"""Predicting the click itself: a head on the language model, trained with it, over logged and generated replies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offrl.corpus.dialogue import GOLD, LOGGED, Candidate, Example
from offrl.corpus.shards import Shard, examples_of
from offrl.methods.method import Method
from offrl.models.click_model import CODE_WIDTH, ClickHead, ClickModel, reply_logits
from offrl.models.language_model import LanguageModel
from offrl.models.network import ForwardRequest, KeepStates, Network
from offrl.rewards.click_labels import ClickLabels, Scores, scores_of, soft_click
from offrl.rewards.contradiction import contradiction
from offrl.tokens.packing import Pack, SampleGroup
from offrl.tokens.tree import Sample
from offrl.training.objective import Loss, LossInputs, Predictions, Totals

if TYPE_CHECKING:
    from offrl.config import methods as config  # noqa: F401

_STANDARDISING_DIALOGUES = 32


@dataclass(frozen=True)
class BankTurn(Sample):
    """A turn's gold reply, with how the bank's replies would have fared in its place."""

    scores: Scores = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class ClickForecast:
    """A pack's log-odds beside its labels. A sample is either a turn of the bank's, or one reply."""

    is_bank: Tensor
    bank_logits: Tensor
    bank_labels: Tensor
    reply_logits: Tensor
    reply_labels: Tensor


def fitted_offset(logits: Tensor, clicks: Tensor) -> float:
    """What to add to the log-odds to match the click rate. A unit normal prior keeps it small where clicks are few."""
    low = -10.0
    high = 10.0
    for _ in range(30):
        middle = (low + high) / 2
        if ((logits + middle).sigmoid() - clicks).sum() + middle > 0:
            high = middle
        else:
            low = middle
    return (low + high) / 2


class ClickMethod(Method["config.Click"]):
    """Every turn labels every reply of the bank, so nothing is sampled. Imitation keeps the model able to write."""

    offsets = (0.0, 0.0)

    def begin(self, model: LanguageModel, shards: Sequence[Shard]) -> None:
        self.labels = ClickLabels.of(shards, self.rule.threshold)
        self._clicks_a_turn = max(1.0, float(self.labels.training.sum(1).mean()))
        head = ClickHead(model.hidden_size, len(self.labels.replies))
        head.prior = self.labels.prior
        head.codes.weight.data = self.labels.codes(CODE_WIDTH)
        states = self._states(model, shards)
        head.centre = states.mean(0)
        head.spread = states.std(0, correction=0) + 0.1 * states.std(0, correction=0).mean() + 1e-6
        self.head = head

    def _states(self, model: LanguageModel, shards: Sequence[Shard]) -> Tensor:
        """[turns, 2, D] before and after some gold replies. A few of a trunk's features dwarf all the others."""
        turns = filter(None, map(self.bank_groups, examples_of(shards)))
        samples = [[group[0] for group in groups] for groups in islice(turns, _STANDARDISING_DIALOGUES)]
        passes = Network(model.lm, model.flat, KeepStates()).over(samples, ForwardRequest(logprobs=False))
        places = ((out["hidden"], pack.state[pack.first], pack.state[pack.last]) for pack, out in passes)
        return torch.cat(
            [torch.stack([hidden[first], hidden[last]], 1).float().cpu() for hidden, first, last in places]
        )

    def bank_groups(self, example: Example) -> list[SampleGroup]:
        """For an example whose candidates are the bank's scores."""
        dialogue = example.dialogue
        contexts = self.builder.renderer.contexts(dialogue.messages, dialogue.grounding)
        groups: list[SampleGroup] = []
        for turn, (gold, *near) in example.by_turn().items():
            for sample in self.builder.group([self.builder.sample(contexts[turn], gold, 0.0)]):
                groups.append([BankTurn(sample.prompt, sample.reply, scores=scores_of(near))])
        return groups

    def _label(self, candidate: Candidate, gold: str) -> float:
        if LOGGED in candidate.measures:
            return candidate.measures[LOGGED]
        return 0.0 if contradiction(candidate.text, gold) else soft_click(candidate.bertscore or 0, self.rule.threshold)

    def groups(self, example: Example) -> list[SampleGroup]:
        """For generated replies, and those that an agent was really shown."""
        dialogue = example.dialogue
        contexts = self.builder.renderer.contexts(dialogue.messages, dialogue.grounding)
        groups = []
        for turn, candidates in example.with_logged().by_turn().items():
            distinct = {c.text.strip(): c for c in candidates if c.rank != GOLD}.values()
            samples = (self.builder.sample(contexts[turn], c, self._label(c, example.gold(c))) for c in distinct)
            groups.append(self.builder.group(samples))
        return list(filter(None, groups))

    def totals(self, groups: Sequence[SampleGroup]) -> Totals:
        return Totals(len(groups))

    def forecast(self, pack: Pack, predictions: Predictions) -> ClickForecast:
        device = pack.target.device
        is_bank = torch.tensor([isinstance(sample, BankTurn) for sample in pack.samples], device=device)
        labels = self.labels.table([sample.scores for sample in pack.samples if isinstance(sample, BankTurn)])
        of_replies = reply_logits(predictions.reply_terms, pack.sample_sums(predictions.logprobs).detach())
        return ClickForecast(
            is_bank, predictions.bank_logits[is_bank], labels.to(device), of_replies[~is_bank], pack.rewards[~is_bank]
        )

    def loss(self, inputs: LossInputs) -> Loss:
        pack = inputs.pack
        found = self.forecast(pack, inputs.predictions)
        is_bank = found.is_bank
        lengths = pack.sample_sums(torch.ones_like(inputs.predictions.logprobs))
        shares = lengths.new_tensor([1 / len(group) for group in pack.groups for _ in group])
        bank = F.binary_cross_entropy_with_logits(found.bank_logits, found.bank_labels, reduction="none")
        bank = bank.sum(1) / self._clicks_a_turn
        gold = (-pack.sample_sums(inputs.predictions.logprobs) / lengths)[is_bank]
        replies = F.binary_cross_entropy_with_logits(found.reply_logits, found.reply_labels, reduction="none")
        replies = replies * shares[~is_bank]
        values = torch.cat([bank + self.settings.imitation * gold, replies])
        return Loss(values, {"bank_loss": bank, "gold_loss": gold, "reply_loss": replies})

    def state(self) -> dict[str, Any]:
        return {"offsets": self.offsets}

    def restore(self, state: dict[str, Any]) -> None:
        self.offsets = state["offsets"]

    def export_head(self, weights: dict[str, Tensor], path: Path) -> None:
        ClickModel.write(path, weights, self.labels.replies, self.labels.overlap, self.offsets, self.settings.aim)
