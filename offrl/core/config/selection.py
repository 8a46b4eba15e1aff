"""The settings of response selection: as a job of its own, and as the main job's selector."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from offrl.core.config.section import Count, Fraction, Location, NotNegative, Section
from offrl.core.config.training import Optimising

StrategyKind = Literal[
    "head_only", "tail_only", "hybrid", "longest_first", "speaker_aware", "hierarchical", "combined", "strides"
]
STRATEGIES: list[str] = list(get_args(StrategyKind))
Length = Annotated[Count, Field(ge=8)]
ENCODER = "google-bert/bert-base-uncased"


class Truncation(Section):
    """How a long chat is cut to fit an encoder."""

    kind: StrategyKind = "tail_only"
    head: Count | None = None
    drop: Literal["newest", "oldest"] = "newest"
    pool: Literal["mean", "max", "attention"] = "mean"
    combine: Literal["max", "mean"] = "max"
    windows: Annotated[Count, Field(le=64)] = 8


class Contender(Truncation):
    """A truncation strategy to compare with the others."""

    trained_as: StrategyKind | None = None

    def training(self) -> dict[str, Any]:
        """The strategy that its weights are trained with. Those that only combine predictions use the plain model."""
        kind = self.trained_as or ("tail_only" if self.kind in ("combined", "strides") else self.kind)
        return self.identity("trained_as") if kind == self.kind else Truncation(kind=kind).identity()


class SelectorTraining(Optimising):
    """How a response selector is trained."""

    epochs: Count = 3
    lr: NotNegative = 2e-5
    weight_decay: NotNegative = 0.01
    schedule: Literal["cosine", "linear", "constant"] = "linear"
    warmup: Fraction = 0.1
    dropout: bool = True
    learns: Literal["clicks", "pairs"] = "clicks"

    @property
    def epoch_count(self) -> int:
        return self.epochs

    @property
    def uses_dropout(self) -> bool:
        return self.dropout


class Negatives(Section):
    """How many wrong replies stand beside each right one."""

    train: Annotated[Count, Field(le=256)] = 1
    test: Annotated[Count, Field(le=256)] = 9


class Selector(SelectorTraining):
    """A cross-encoder that ranks a model's candidates."""

    model: Location = ENCODER
    trained: Location | None = None
    length: Length = 512
    strategy: Truncation = Truncation()
