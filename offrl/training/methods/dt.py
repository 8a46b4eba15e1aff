"""The Decision Transformer (Chen et al. 2021): every reply, after a token that names its reward's bin."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field

from offrl.core.config.section import Count
from offrl.core.config.training import Offline, Supervised
from offrl.core.errors import UserError
from offrl.data.dialogue import Candidate
from offrl.data.shards import Shard
from offrl.models.metadata import ModelMetadata
from offrl.models.tokens.packing import SampleGroup
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.models.tokens.tree import Ids
from offrl.training.methods.method import Method
from offrl.training.methods.samples import measure_all, quantile_edges
from offrl.training.methods.spec import MethodSpec


class Binned(Supervised):
    """Training that conditions on a reward bin."""

    usual_lr: ClassVar[float] = 3e-4

    bins: Annotated[Count, Field(ge=2, le=64)] = 2
    edges: Literal["fixed", "quantile"] = "fixed"
    threshold: float | None = None
    mark_history: bool = False


class Dt(Binned, Offline):
    """Decision Transformer."""

    usual_lr: ClassVar[float] = 1e-4

    kind: Literal["dt"] = "dt"
    epochs: Count = 3
    gold: bool | None = False


Settings = TypeVar("Settings", bound=Binned)


def bin_of(score: float, edges: Sequence[float]) -> int:
    return bisect_left(edges, score)


class DtMethod(Method[Settings]):
    """Learns every reply after its reward's token, and is then prompted with the best token."""

    @classmethod
    def prompt_format(cls, settings: Any, base: PromptFormat) -> PromptFormat:
        return replace(base, bins=settings.bins, mark_history=settings.mark_history)

    @classmethod
    def cuts(cls, settings: Binned, threshold: float | None) -> tuple[float, ...]:
        threshold = threshold if settings.threshold is None else settings.threshold
        if settings.edges == "quantile" or threshold is None:
            return ()
        if settings.bins == 2:
            return (threshold,)
        return tuple(index / settings.bins for index in range(1, settings.bins))

    def prepare(self, shards: Sequence[Shard]) -> None:
        bins = self.settings.bins
        if bins == 2 and self.settings.edges == "fixed":
            self.edges: tuple[float, ...] = (self.cut(shards),)
        else:
            self.edges = self.cuts(self.settings, self.rule.cut)
        if not self.edges:
            self.edges = quantile_edges(measure_all(shards, self.uses, self.rule.score), bins)
        if not self.uses_gold and not self._fills_top_bin(shards):
            self.fall_back_on_gold()
        if not self._fills_top_bin(shards):
            raise UserError(
                f"No reply scores above {self.edges[-1]:g}, so the top reward token would never be trained. "
                f"Lower `{'threshold' if bins == 2 else 'bins'}`, or set `edges: quantile`."
            )

    def _fills_top_bin(self, shards: Sequence[Shard]) -> bool:
        scores = (score for shard in shards for score in measure_all([shard], self.uses, self.rule.score))
        return any(score > self.edges[-1] for score in scores)

    def _bin_from_top(self, candidate: Candidate) -> int:
        """The bin as a negative index, so that the best has the top token even when equal edges have merged."""
        return bin_of(self.rule.score(candidate), self.edges) - len(self.edges) - 1

    def samples(self, context: Ids, candidates: list[Candidate]) -> SampleGroup:
        builder = self.builder
        return builder.group(builder.sample(context, c, self.rule.reward(c), self._bin_from_top(c)) for c in candidates)

    def metadata(self, base: ModelMetadata) -> ModelMetadata:
        return replace(base, edges=self.edges)


SPECS = [
    MethodSpec(
        "dt",
        Dt,
        DtMethod,
        "a Decision Transformer, trained on replies marked good or bad, and then asked for a good one.",
    ),
]
