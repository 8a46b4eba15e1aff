"""Predicting the click itself: a head on the language model, trained with it, over logged and generated replies."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from offrl.core.config.section import Count, Fraction, NotNegative
from offrl.core.config.training import Aim, InEpochs, SamplingSettings, Supervised
from offrl.core.storage.stage import stable_seed
from offrl.data.dialogue import GOLD, LOGGED, Candidate, Example
from offrl.data.shards import Shard, examples_of
from offrl.data.text.contradiction import contradiction
from offrl.models.click_model import ClickHead, reply_logits
from offrl.models.network import ForwardRequest, KeepStates, Network
from offrl.models.tokens.packing import Pack, SampleGroup
from offrl.models.tokens.tree import Ids, Sample
from offrl.rewards.click_labels import ClickLabels, Scores, scores_of, soft_click
from offrl.training.methods.bank_fitting import bank_loss, new_bank_head
from offrl.training.methods.method import Method
from offrl.training.objective import Loss, LossInputs, Predictions

_STANDARDISING_DIALOGUES = 32
_TURNS_FOR_A_NEGATIVE = 4


BANK = 2400


class Click(Supervised, InEpochs):
    """A head that predicts each reply's chance of a click."""

    kind: Literal["click"] = "click"
    epochs: Count = 1
    schedule: Literal["cosine", "linear", "constant"] = "linear"
    warmup: Fraction = 0.05
    candidates: SamplingSettings = SamplingSettings()
    bank: Annotated[Count, Field(le=8000)] = BANK
    imitation: NotNegative = 1.0
    aim: Aim = "clicks"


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


class ClickMethod(Method[Click]):
    """Learns every bank reply's click at every turn, with an imitation loss that keeps the model able to write."""

    averages_groups = True

    def begin(self, shards: Sequence[Shard]) -> None:
        self.labels = ClickLabels.of(shards, self.rule.threshold)
        before, after = self._states(shards).unbind(1)
        head = ClickHead(self.model.hidden_size, len(self.labels.replies))
        head.bank = new_bank_head(self.labels, before)
        head.reply.standardise_as(after)
        self.head = head

    def _states(self, shards: Sequence[Shard]) -> Tensor:
        """[turns, 2, D] before and after some gold replies."""
        turns = filter(None, map(self.bank_groups, examples_of(shards)))
        samples = [[group[0] for group in groups] for groups in islice(turns, _STANDARDISING_DIALOGUES)]
        passes = Network(self.model.lm, self.model.flat, KeepStates()).over(samples, ForwardRequest(logprobs=False))
        places = ((out["hidden"], pack.state[pack.first], pack.state[pack.last]) for pack, out in passes)
        return torch.cat(
            [torch.stack([hidden[first], hidden[last]], 1).float().cpu() for hidden, first, last in places]
        )

    def bank_groups(self, example: Example) -> list[SampleGroup]:
        """Samples from an example whose candidates are the bank's scores."""
        dialogue = example.dialogue
        contexts = self.builder.renderer.contexts(dialogue.messages, dialogue.grounding)
        groups: list[SampleGroup] = []
        for turn, (gold, *near) in example.by_turn().items():
            scores = scores_of(near)
            negatives = self._random_negatives(stable_seed(dialogue.key, turn), contexts[turn], scores)
            for sample in self.builder.group([self.builder.sample(contexts[turn], gold, 0.0)]):
                groups.append([BankTurn(sample.prompt, sample.reply, scores=scores), *negatives])
        return groups

    def _random_negatives(self, seed: int, context: Ids, scores: Scores) -> SampleGroup:
        """Draws a random bank reply for some turns, since generated ones never show the head an unlikely reply."""
        place, turn = divmod(seed, _TURNS_FOR_A_NEGATIVE)
        if turn:
            return []
        text = self.labels.replies[place % len(self.labels.replies)]
        label = soft_click(scores[text], self.rule.threshold) if text in scores else 0.0
        return self.builder.group([self.builder.sample(context, Candidate(0, 0, text), label)])

    def bank_prompts(self, example: Example) -> list[SampleGroup]:
        """The same turns cut to one reply token, for a pass that wants only the state before each reply."""
        return [[replace(turn, reply=turn.reply[:1])] for turn, *_ in self.bank_groups(example)]

    def _label(self, candidate: Candidate, gold: str) -> float:
        if LOGGED in candidate.measures:
            return candidate.measures[LOGGED]
        return 0.0 if contradiction(candidate.text, gold) else soft_click(candidate.bertscore or 0, self.rule.threshold)

    def groups(self, example: Example) -> list[SampleGroup]:
        """Samples from generated replies, and from those that an agent was really shown."""
        dialogue = example.dialogue
        contexts = self.builder.renderer.contexts(dialogue.messages, dialogue.grounding)
        groups = []
        for turn, candidates in example.with_logged().by_turn().items():
            distinct = {c.text.strip(): c for c in candidates if c.rank != GOLD}.values()
            samples = (self.builder.sample(contexts[turn], c, self._label(c, example.gold(c))) for c in distinct)
            groups.append(self.builder.group(samples))
        return list(filter(None, groups))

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
        bank = bank_loss(found.bank_logits, found.bank_labels, self.labels)
        gold = (-pack.sample_sums(inputs.predictions.logprobs) / lengths)[is_bank]
        replies = F.binary_cross_entropy_with_logits(found.reply_logits, found.reply_labels, reduction="none")
        replies = replies * shares[~is_bank]
        values = torch.cat([bank + self.settings.imitation * gold, replies])
        return Loss(values, {"bank_loss": bank, "gold_loss": gold, "reply_loss": replies})
