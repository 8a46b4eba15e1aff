"""Teacher forcing, and its two uses on scored candidates (Sodhi et al. 2023)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from offrl.corpus.dialogue import GOLD, Candidate, Example
from offrl.corpus.shards import Shard
from offrl.methods.method import Method
from offrl.tokens.packing import Turn
from offrl.tokens.tree import Ids

if TYPE_CHECKING:
    from offrl.config import methods as config  # noqa: F401


class Tf(Method["config.Base"]):
    """The base model learns every token of the dialogues."""

    def turns(self, example: Example) -> list[Turn]:
        return [[row] for row in self.fitting(self.renderer.trunk(example.dialogue.messages))]


class TfAll(Method["config.TfAll"]):
    """Every reply, whatever its score."""


class TfTop(Method["config.TfTop"]):
    """Gold replies, and candidates above a threshold or at least at a quantile."""

    def uses(self, candidate: Candidate) -> bool:
        return self.settings.gold or candidate.rank != GOLD

    def prepare(self, shards: Sequence[Shard]) -> None:
        self._cut = self.rule.threshold if self.settings.threshold is None else self.settings.threshold
        if self.settings.quantile is not None:
            self._cut = float(np.quantile(self.values(shards, self.rule.score), self.settings.quantile))

    def passes(self, score: float) -> bool:
        return score > self._cut if self.settings.quantile is None else score >= self._cut

    def rows(self, context: Ids, candidates: list[Candidate]) -> Turn:
        return super().rows(context, [c for c in candidates if c.rank == GOLD or self.passes(self.rule.score(c))])
