"""What a method is. The defaults are those of supervised training on every scored reply."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from offrl.corpus.dialogue import GOLD, Candidate, Example
from offrl.corpus.shards import Shard
from offrl.methods.samples import SampleBuilder
from offrl.models.language_model import LanguageModel
from offrl.models.metadata import ModelMetadata
from offrl.rewards.rule import RewardRule
from offrl.tokens.packing import SampleGroup
from offrl.tokens.prompt_format import PromptFormat
from offrl.tokens.tree import Ids
from offrl.training.objective import Loss, LossInputs, Objective

Settings = TypeVar("Settings")


class Method(Objective, Generic[Settings]):
    """A way to fine-tune a language model: which replies become samples, and their loss."""

    def __init__(self, settings: Settings, rule: RewardRule, model: LanguageModel) -> None:
        self.settings = settings
        self.rule = rule
        self.builder = SampleBuilder(model.renderer)
        self.head = self.build_head(model)

    @classmethod
    def prompt_format(cls, settings: Any, base: PromptFormat) -> PromptFormat:
        return base

    def build_head(self, model: LanguageModel) -> nn.Module | None:
        return None

    def begin(self, model: LanguageModel, shards: Sequence[Shard]) -> None:
        """Before the learner takes the network, for a head whose shape or first weights come from the data."""

    def prepare(self, shards: Sequence[Shard]) -> None:
        """Derives cuts or bins from the training candidates."""

    def uses(self, candidate: Candidate) -> bool:
        """A method that has the setting `gold` can leave out the agents' own replies."""
        return candidate.rank != GOLD or getattr(self.settings, "gold", None) is not False

    def groups(self, example: Example) -> list[SampleGroup]:
        """One for each agent turn that has something to train on."""
        contexts = self.builder.renderer.contexts(example.dialogue.messages, example.dialogue.grounding)
        groups = []
        for turn, candidates in example.with_logged().by_turn().items():
            group = self.samples(contexts[turn], list(filter(self.uses, candidates)))
            if group:
                groups.append(group)
        return groups

    def samples(self, context: Ids, candidates: list[Candidate]) -> SampleGroup:
        return self.builder.group(self.builder.sample(context, c, self.rule.reward(c)) for c in candidates)

    def loss(self, inputs: LossInputs) -> Loss:
        return Loss(-inputs.predictions.logprobs)

    def export_head(self, weights: dict[str, Tensor], path: Path) -> None:
        """Adds the head to a model folder, if inference needs it."""

    def metadata(self, base: ModelMetadata) -> ModelMetadata:
        """With whatever inference needs to know of this method."""
        return base
