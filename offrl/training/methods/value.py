"""A conversation's value: its discounted outcome, regressed on the states before and after each agent reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, cast

import torch.nn.functional as F
from torch import Tensor

from offrl.core.config.section import Fraction, Share
from offrl.core.config.training import InEpochs
from offrl.core.storage.stage import stable_seed
from offrl.data.dialogue import GOLD, Candidate, Dialogue, Example
from offrl.data.shards import Shard, examples_of
from offrl.models.metadata import VALUE
from offrl.models.network import ForwardRequest, Network
from offrl.models.outcome_words import FOLDS, OutcomeWords
from offrl.models.output_layer import VocabSample
from offrl.models.tokens.packing import Pack, SampleGroup
from offrl.models.tokens.tree import Sample
from offrl.models.value_model import OutcomeHead, save_value_head, values_around
from offrl.training.methods.method import Method
from offrl.training.methods.spec import MethodSpec, Stages
from offrl.training.objective import Loss, LossInputs

_MOST_DIALOGUES = 20_000
"""For the words' regression, which holds them in memory."""


class Value(InEpochs):
    """A head that predicts a conversation's outcome, before and after each reply."""

    schedule: Literal["cosine", "linear", "constant"] = "linear"
    warmup: Fraction = 0.05
    gamma: Share = 1.0


@dataclass(frozen=True)
class _Valued(Sample):
    """A gold reply, with the log-odds that the chat's words give before it and after it."""

    by_words: tuple[float, float] = (0.0, 0.0)


def _fold(dialogue: Dialogue) -> int:
    return stable_seed("words", dialogue.conversation or dialogue.id) % FOLDS


class ValueMethod(Method[Value]):
    """Monte Carlo returns (Abdulhai et al. 2023). A conversation with no outcome teaches it nothing."""

    averages_groups = True

    def begin(self, shards: Sequence[Shard]) -> None:
        self.head = OutcomeHead(self.model.hidden_size)
        assert self.rule.returns
        dialogues = (example.dialogue for example in examples_of(shards))
        rated = ((each, returns, _fold(each)) for each in dialogues if (returns := self.rule.returns.of(each)))
        self._words = OutcomeWords.fit(list(islice(rated, _MOST_DIALOGUES)))

    def groups(self, example: Example) -> list[SampleGroup]:
        assert self.rule.returns
        dialogue = example.dialogue
        returns = self.rule.returns.of(dialogue)
        replies = [Candidate(turn, GOLD, dialogue.messages[turn].content) for turn in returns]
        contexts = self.builder.renderer.contexts(dialogue.messages, dialogue.grounding)
        groups: list[SampleGroup] = []
        for reply, by_words in zip(replies, self._words.logits(dialogue, replies, _fold(dialogue)), strict=True):
            for sample in self.builder.group([self.builder.sample(contexts[reply.turn], reply, returns[reply.turn])]):
                groups.append([_Valued(sample.prompt, sample.reply, sample.reward, by_words=by_words)])
        return groups

    def request(self, pack: Pack, vocab_sample: VocabSample | None, ref_model: Network | None) -> ForwardRequest:
        return ForwardRequest(logprobs=False)

    def loss(self, inputs: LossInputs) -> Loss:
        """Cross-entropy on returns in [0, 1]. Like squared error it is least at their mean, but it stays in range."""
        pack = inputs.pack
        by_words = pack.rewards.new_tensor([cast(_Valued, sample).by_words for sample in pack.samples]).T
        before, after = (
            F.binary_cross_entropy_with_logits(logits + given, pack.rewards, reduction="none")
            for logits, given in zip(values_around(pack, inputs.predictions.values), by_words, strict=True)
        )
        return Loss((before + after) / 2)

    def export_head(self, weights: dict[str, Tensor], path: Path) -> None:
        save_value_head(path, weights)
        self._words.save(path / VALUE)


SPECS = [
    MethodSpec(
        "value",
        Value,
        ValueMethod,
        "a model that estimates the conversation's outcome after a reply.",
        Stages.OWN_SECTION,
        scorer=VALUE,
        version=2,
    ),
]
