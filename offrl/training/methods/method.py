"""What a method is. The defaults are those of supervised training on every scored reply."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch import Tensor, nn

from offrl.core.config.parts import Candidates, Reward
from offrl.core.config.training import Offline
from offrl.core.storage.folder import Folder
from offrl.data.dialogue import GOLD, Candidate, Example
from offrl.data.shards import Shard
from offrl.models.decoding.interface import SamplingParams
from offrl.models.metadata import ModelMetadata
from offrl.models.tokens.packing import SampleGroup
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.models.tokens.tree import Ids
from offrl.rewards.rule import RewardRule
from offrl.training.methods.samples import SampleBuilder, measure_all, quantile_edges
from offrl.training.objective import Loss, LossInputs, Objective

if TYPE_CHECKING:
    from offrl.models.language_model import LanguageModel
log = logging.getLogger(__name__)

Settings = TypeVar("Settings")


def sampling_of(wanted: Candidates, seed: int) -> SamplingParams:
    if wanted.search == "beam":
        return SamplingParams("beam", wanted.count)
    return SamplingParams("sample", wanted.count, wanted.temperature, seed, wanted.top_p)


class Method(Objective, Generic[Settings]):
    """A way to fine-tune a language model: which replies become samples, and their loss."""

    head: nn.Module | None = None
    collects = False
    """Whether each round after the first samples and stores new replies, for `pool`."""

    def __init__(self, settings: Settings, rule: RewardRule, model: "LanguageModel") -> None:
        self.settings = settings
        self.rule = rule
        self.builder = SampleBuilder(model.renderer)
        self.model = model
        self.uses_gold = getattr(settings, "gold", None) is not False

    @classmethod
    def check(cls, settings: Any, candidates: Candidates, reward: Reward) -> None:
        """Raises ValueError if its settings do not suit each other or the rest of the job."""

    @classmethod
    def rollout_sampling(cls, settings: Any, candidates: Candidates, seed: int) -> SamplingParams | None:
        """How it draws replies in the actor loop. None if it trains outside that loop."""
        return SamplingParams() if isinstance(settings, Offline) and settings.select == "reward" else None

    @classmethod
    def cuts(cls, settings: Any, threshold: float | None) -> tuple[float, ...]:
        """The scores, fixed beforehand, at which it parts better replies from worse. `threshold` is the rule's cut."""
        return ()

    def cut(self, shards: Sequence[Shard]) -> float:
        """The score that a good reply is above: a fixed one, or else that of the candidates' best quarter."""
        fixed = self.cuts(self.settings, self.rule.cut)
        if fixed:
            return fixed[0]
        scores = measure_all(shards, lambda candidate: candidate.rank != GOLD, self.rule.score)
        if len(set(scores)) < 2:
            scores = measure_all(shards, lambda _: True, self.rule.score)
        return quantile_edges(scores, 4)[-1]

    def fall_back_on_gold(self) -> None:
        """For candidates of which none is good."""
        log.warning("No candidate scores above the threshold, so the agents' replies stand in as the good ones")
        self.uses_gold = True

    @classmethod
    def code_identity(cls, settings: Any) -> list[str]:
        """Digests of any code outside offrl that its result depends on."""
        return []

    @classmethod
    def prompt_format(cls, settings: Any, base: PromptFormat) -> PromptFormat:
        return base

    def begin(self, shards: Sequence[Shard]) -> None:
        """Builds any `head`, which may depend on the data, before the learner takes the network."""

    def prepare(self, shards: Sequence[Shard]) -> None:
        """Derives cuts or bins from the training candidates."""

    def pool(self, shards: Sequence[Shard], rounds: Sequence[Folder]) -> Sequence[Shard]:
        """What a round trains on, given the base model's candidates and the replies that each round has collected."""
        return shards

    def uses(self, candidate: Candidate) -> bool:
        """Whether to train on a candidate. `gold: false` leaves out the agents' own replies."""
        if candidate.cut_off and candidate.tokens is None:  # another model's fragment would be given an end marker
            return False
        return candidate.rank != GOLD or self.uses_gold

    def groups(self, example: Example) -> list[SampleGroup]:
        """A group of samples for each agent turn that has something to train on."""
        contexts = self.builder.renderer.contexts(example.dialogue.messages, example.dialogue.grounding)
        turns = example.with_logged().by_turn().items()
        groups = (self.samples(contexts[turn], list(filter(self.uses, candidates))) for turn, candidates in turns)
        return list(filter(None, groups))

    def samples(self, context: Ids, candidates: list[Candidate]) -> SampleGroup:
        return self.builder.group(self.builder.sample(context, c, self.rule.reward(c)) for c in candidates)

    def loss(self, inputs: LossInputs) -> Loss:
        return Loss(-inputs.predictions.logprobs)

    def export_head(self, weights: dict[str, Tensor], path: Path) -> None:
        """Adds the head to a model folder, if inference needs it."""

    def metadata(self, base: ModelMetadata) -> ModelMetadata:
        """Adds what inference needs to know of this method."""
        return base
