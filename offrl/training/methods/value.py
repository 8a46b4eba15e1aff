"""A conversation's value: its discounted outcome, regressed on the states before and after each agent reply."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from offrl.core.config.section import Fraction, Share
from offrl.core.config.training import InEpochs
from offrl.data.dialogue import GOLD, Candidate, Example
from offrl.data.shards import Shard
from offrl.models.metadata import VALUE
from offrl.models.network import ForwardRequest, Network
from offrl.models.output_layer import VocabSample
from offrl.models.tokens.packing import Pack, SampleGroup
from offrl.models.value_model import OutcomeHead, save_value_head, values_around
from offrl.training.methods.method import Method
from offrl.training.methods.spec import MethodSpec, Stages
from offrl.training.objective import Loss, LossInputs


class Value(InEpochs):
    """A head that predicts a conversation's outcome, before and after each reply."""

    schedule: Literal["cosine", "linear", "constant"] = "linear"
    warmup: Fraction = 0.05
    gamma: Share = 1.0


class ValueMethod(Method[Value]):
    """Monte Carlo returns (Abdulhai et al. 2023). A conversation with no outcome teaches it nothing."""

    averages_groups = True

    def begin(self, shards: Sequence[Shard]) -> None:
        self.head = OutcomeHead(self.model.hidden_size)

    def groups(self, example: Example) -> list[SampleGroup]:
        assert self.rule.returns
        dialogue = example.dialogue
        returns = self.rule.returns.of(dialogue).items()
        targets = ((Candidate(turn, GOLD, dialogue.messages[turn].content), target) for turn, target in returns)
        return self.builder.separately(dialogue, targets)

    def request(self, pack: Pack, vocab_sample: VocabSample | None, ref_model: Network | None) -> ForwardRequest:
        return ForwardRequest(logprobs=False)

    def loss(self, inputs: LossInputs) -> Loss:
        """Cross-entropy on returns in [0, 1]. Like squared error it is least at their mean, but it stays in range."""
        pack = inputs.pack
        before, after = (
            F.binary_cross_entropy_with_logits(logits, pack.rewards, reduction="none")
            for logits in values_around(pack, inputs.predictions.values)
        )
        return Loss((before + after) / 2)

    def export_head(self, weights: dict[str, Tensor], path: Path) -> None:
        save_value_head(path, weights)


SPECS = [
    MethodSpec(
        "value",
        Value,
        ValueMethod,
        "a model that estimates the conversation's outcome after a reply.",
        Stages.OWN_SECTION,
        scorer=VALUE,
    ),
]
