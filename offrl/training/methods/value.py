"""A conversation's value: its discounted outcome, regressed on the states before and after each agent reply."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from offrl.core.config.section import Fraction, Share
from offrl.core.config.training import InEpochs
from offrl.data.dialogue import GOLD, Candidate, Example
from offrl.models.metadata import VALUE
from offrl.models.network import ForwardRequest, Network
from offrl.models.output_layer import VocabSample
from offrl.models.tokens.packing import Pack, SampleGroup
from offrl.models.value_model import OutcomeHead, save_value_head, values_around
from offrl.training.methods.method import Method
from offrl.training.methods.spec import MethodSpec, Stages
from offrl.training.objective import Loss, LossInputs, Totals

if TYPE_CHECKING:
    from offrl.models.language_model import LanguageModel


class Value(InEpochs):
    """A head that predicts a conversation's outcome, before and after each reply."""

    schedule: Literal["cosine", "linear", "constant"] = "linear"
    warmup: Fraction = 0.05
    gamma: Share = 1.0


class ValueMethod(Method[Value]):
    """Monte Carlo returns (Abdulhai et al. 2023). A conversation with no outcome teaches it nothing."""

    def build_head(self, model: "LanguageModel") -> nn.Module:
        return OutcomeHead(model.hidden_size)

    def groups(self, example: Example) -> list[SampleGroup]:
        dialogue = example.dialogue
        assert self.rule.returns
        contexts = self.builder.renderer.contexts(dialogue.messages, dialogue.grounding)
        samples = (
            self.builder.sample(contexts[turn], Candidate(turn, GOLD, dialogue.messages[turn].content), target)
            for turn, target in self.rule.returns.of(dialogue).items()
        )
        return [[sample] for sample in self.builder.group(samples)]

    def totals(self, groups: Sequence[SampleGroup]) -> Totals:
        return Totals(len(groups))

    def request(self, pack: Pack, vocab_sample: VocabSample | None, ref_model: Network | None) -> ForwardRequest:
        return ForwardRequest(logprobs=False)

    def loss(self, inputs: LossInputs) -> Loss:
        """Cross-entropy is least at the mean of a target between 0 and 1, as squared error is, and stays in range."""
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
