"""Teacher forcing (TF), which is supervised fine-tuning, and its uses on scored candidates (Sodhi et al. 2023)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from offrl.corpus.dialogue import GOLD, Candidate, Example
from offrl.corpus.shards import Shard
from offrl.methods.method import Method
from offrl.methods.samples import measure_all
from offrl.tokens.packing import SampleGroup
from offrl.tokens.tree import Ids

if TYPE_CHECKING:
    from offrl.config import methods as config  # noqa: F401


class TfMethod(Method["config.Base"]):
    """The base model learns every token of the dialogues."""

    def groups(self, example: Example) -> list[SampleGroup]:
        dialogue = example.dialogue
        samples = self.builder.group(self.builder.renderer.trunk(dialogue.messages, dialogue.grounding))
        return [[sample] for sample in samples]


class ControlMethod(Method["config.Control"]):
    """Learns the gold replies alone, which shows what further training gains without any reward."""

    def groups(self, example: Example) -> list[SampleGroup]:
        dialogue = example.dialogue
        return self.builder.separately(dialogue, ((reply, 1.0) for reply in dialogue.answered(lambda _: []).candidates))


class TfAllMethod(Method["config.TfAll"]):
    """Learns every reply, whatever its score."""


class TfTopMethod(Method["config.TfTop"]):
    """Learns gold replies, and candidates above a threshold or at least at a quantile."""

    def prepare(self, shards: Sequence[Shard]) -> None:
        self._cut = self.rule.threshold if self.settings.threshold is None else self.settings.threshold
        if self.settings.quantile is not None:
            self._cut = float(np.quantile(measure_all(shards, self.uses, self.rule.score), self.settings.quantile))

    def passes(self, score: float) -> bool:
        return score > self._cut if self.settings.quantile is None else score >= self._cut

    def samples(self, context: Ids, candidates: list[Candidate]) -> SampleGroup:
        return super().samples(context, [c for c in candidates if c.rank == GOLD or self.passes(self.rule.score(c))])
