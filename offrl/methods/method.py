"""What a method is. The defaults are those of supervised training on every scored reply."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from offrl.corpus.dialogue import Candidate, Example
from offrl.corpus.shards import Shard, examples_of
from offrl.models.card import Card
from offrl.models.language_model import LanguageModel
from offrl.models.lora import Unadapted
from offrl.models.network import Network, Outputs, part
from offrl.rewards.rule import RewardRule
from offrl.tokens.markup import Markup
from offrl.tokens.packing import Pack, Turn
from offrl.tokens.tree import Ids, Row
from offrl.training.dataset import Dataset
from offrl.training.learner import Learner
from offrl.training.objective import Objective, Totals
from offrl.training.sampled_softmax import ColumnSampler

Settings = TypeVar("Settings")


class Method(Objective, Generic[Settings]):
    def __init__(
        self, settings: Settings, rule: RewardRule, model: LanguageModel, load_start: Callable[[], LanguageModel]
    ) -> None:
        self.settings, self.rule, self.model, self.renderer = settings, rule, model, model.renderer
        self._load_start = load_start
        self.dropped = 0
        """Rows left out so far because the reply alone fills the model."""

    @classmethod
    def markup(cls, settings: Any, base: Markup) -> Markup:
        return base

    @cached_property
    def start(self) -> LanguageModel:
        """A frozen copy of the model that training started from, loaded only if the method uses it."""
        return self._load_start()

    @cached_property
    def reference(self) -> Network:
        if self.model.adapter:
            return Unadapted(self.model.lm, self.model.flat, self.model.adapter)
        return Network(self.start.lm.requires_grad_(False), self.start.flat)

    def head(self) -> nn.Module | None:
        return None

    def prepare(self, shards: Sequence[Shard]) -> None:
        """Derive cuts or bins from the training rows."""

    def values(self, shards: Sequence[Shard], measure: Callable[[Candidate], float]) -> list[float]:
        return [measure(c) for e in examples_of(shards) for c in e.with_logged().candidates if self.uses(c)]

    def uses(self, candidate: Candidate) -> bool:
        return True

    def turns(self, example: Example) -> list[Turn]:
        contexts = self.renderer.contexts(example.dialogue.messages)
        turns = (
            self.rows(contexts[turn], list(filter(self.uses, found)))
            for turn, found in example.with_logged().by_turn().items()
        )
        return [rows for rows in turns if rows]

    def rows(self, context: Ids, candidates: list[Candidate]) -> Turn:
        return self.fitting(self.row(context, candidate) for candidate in candidates)

    def row(self, context: Ids, candidate: Candidate, reward_bin: int = -1) -> Row | None:
        reply = self.renderer.reply(candidate.text, candidate.tokens)
        return self.renderer.row(self.renderer.prompt(context, reward_bin), reply, self.rule.reward(candidate))

    def fitting(self, rows: Iterable[Row | None]) -> Turn:
        given = list(rows)
        self.dropped += given.count(None)
        return [row for row in given if row]

    def sample_columns(self, learner: Learner, dataset: Dataset) -> None:
        size = getattr(self.settings, "softmax_sample", None)
        if size and size < self.model.vocabulary:
            learner.sampler = ColumnSampler(size, self.model.vocabulary, dataset)

    def loss(self, outputs: Outputs, pack: Pack, totals: Totals) -> dict[str, Tensor]:
        return {"loss": -outputs["logprobs"]}

    def validate(self, learner: Learner, shards: Sequence[Shard]) -> tuple[float | None, dict[str, float]]:
        """The model's merit, where higher is better, and the figures behind it."""
        loss = learner.mean_loss(Dataset.of_shards(shards, self.turns))
        return (None, {}) if loss is None else (-loss, {"validation_loss": loss})

    def export(self, weights: dict[str, Tensor], path: Path, card: Card) -> None:
        self.model.save(path, part(weights, "lm."))
        card.write(path)
