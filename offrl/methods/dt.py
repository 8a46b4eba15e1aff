"""The Decision Transformer (Chen et al. 2021): every reply, after a token that names its reward's bin."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from torch import Tensor

from offrl.corpus.dialogue import Candidate
from offrl.corpus.shards import Shard
from offrl.errors import UserError
from offrl.methods.method import Method
from offrl.models.card import Card
from offrl.tokens.markup import Markup
from offrl.tokens.packing import Turn
from offrl.tokens.tree import Ids

if TYPE_CHECKING:
    from offrl.config.methods import Binned

Settings = TypeVar("Settings", bound="Binned")


def quantile_edges(scores: Sequence[float], bins: int) -> tuple[float, ...]:
    """An edge at the maximum would leave the top bin empty, so it moves down to the next score."""
    distinct = np.unique(scores)
    if len(distinct) < 2:
        raise UserError("Every reply has the same score, so there is nothing to tell reward bins apart by.")
    edges = np.quantile(scores, np.arange(1, bins) / bins)
    return tuple(np.unique(np.where(edges == distinct[-1], distinct[-2], edges)).tolist())


def bin_of(score: float, edges: Sequence[float]) -> int:
    return bisect_left(edges, score)


class Dt(Method[Settings]):
    @classmethod
    def markup(cls, settings: Any, base: Markup) -> Markup:
        return replace(base, bins=settings.bins, mark_history=settings.mark_history)

    def prepare(self, shards: Sequence[Shard]) -> None:
        bins, threshold = self.settings.bins, self.settings.threshold
        if self.settings.edges == "quantile":
            self.edges = quantile_edges(self.values(shards, self.rule.score), bins)
        elif bins == 2:
            self.edges = (self.rule.threshold if threshold is None else threshold,)
        else:
            self.edges = tuple(index / bins for index in range(1, bins))
        if not any(score > self.edges[-1] for shard in shards for score in self.values([shard], self.rule.score)):
            raise UserError(
                f"No reply scores above {self.edges[-1]:g}, so the top reward token would never be trained. "
                "Lower `threshold`, or set `edges: quantile`."
            )

    def rows(self, context: Ids, candidates: list[Candidate]) -> Turn:
        # Counted from the top, so that the best bin has the top token even when equal edges have merged.
        places = (bin_of(self.rule.score(candidate), self.edges) - len(self.edges) - 1 for candidate in candidates)
        return self.fitting(self.row(context, c, place) for c, place in zip(candidates, places, strict=True))

    def export(self, weights: dict[str, Tensor], path: Path, card: Card) -> None:
        super().export(weights, path, replace(card, edges=self.edges))
