"""What the driver tells the training workers about each model to train."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from offrl.core.config.training import Optimising
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import StageFolder
from offrl.data.shards import Shard
from offrl.models.decoding.interface import SamplingParams
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.rewards.encoders import Encoder
from offrl.rewards.reply_metric import ReplyMetric
from offrl.rewards.rule import RewardRule
from offrl.training.encoder_task import EncoderObjective
from offrl.training.methods.dt import Binned


@dataclass(frozen=True)
class RolloutSpec:
    """How the RL loop draws new replies and scores them."""

    sampling: SamplingParams
    encoder: Encoder | None
    rewards: tuple[ReplyMetric, ...]
    start: Sequence[Shard]
    """The starting model's scored replies on dev."""
    guard: Folder


@dataclass(frozen=True)
class LanguageTask:
    """What a language model's training needs beside its settings."""

    prompt_format: PromptFormat
    rule: RewardRule
    rollouts: RolloutSpec | None = None
    bank_train: Sequence[Shard] = ()
    bank_dev: Sequence[Shard] = ()
    """The bank's scores, for a method that predicts clicks."""


class EncoderSpec(Protocol):
    """What a selector's or a state tracker's training needs beside its settings."""

    def open(self, source: str) -> EncoderObjective: ...


@dataclass(frozen=True)
class TrainSpec:
    """All that a worker is told of one model to train."""

    kind: str
    settings: Optimising | None
    """None keeps the pretrained model as it is."""
    seed: int
    start: StageFolder | str
    """A stage's model, or a pretrained one."""
    task: LanguageTask | EncoderSpec
    train: list[Shard] = field(default_factory=list)
    dev: list[Shard] = field(default_factory=list)
    until: int | None = None
    """The epoch after which a search pauses it."""

    @property
    def rollouts(self) -> RolloutSpec | None:
        return self.task.rollouts if isinstance(self.task, LanguageTask) else None

    @property
    def reward_tokens(self) -> int:
        """How many tokens it adds to the vocabulary of the RL loop's engine."""
        return self.settings.bins if self.rollouts and isinstance(self.settings, Binned) else 0
