"""A dataset's turns, a shard at a time, each with its split, its prompt and its scored replies."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from offrl.core.config.data import Data
from offrl.core.config.section import suggestion
from offrl.core.errors import UserError
from offrl.data.briefing import Briefing
from offrl.data.dataset import BERTSCORE_ALONE, StoredCandidates
from offrl.data.dialogue import ASSISTANT, USER, Candidate, Example
from offrl.data.splits import Splitter
from offrl.data.text.cleaning import Cleaning
from offrl.rewards.rule import CONSISTENT, FROM_BERTSCORE, JUDGE, RewardRule, is_unrated, named_scores

REWARD = "reward"


@dataclass(frozen=True)
class DatasetView:
    """Reads the finished shards of a dataset."""

    dataset: StoredCandidates

    @classmethod
    def at(cls, place: str) -> "DatasetView":
        dataset = StoredCandidates.at(place)
        if not dataset:
            raise UserError(f"{place} is not a dataset. `offrl generate` and `offrl import` make one.")
        return cls(dataset)

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return self.dataset.manifest()

    @cached_property
    def rule(self) -> RewardRule:
        """The reward of the last job that ran on it."""
        return RewardRule(self.manifest.get(REWARD, {"bertclick": 1.0}), self.manifest["settings"].get("threshold", 0))

    @cached_property
    def briefing(self) -> Briefing:
        prompt = self.manifest.get("prompt", {"system": None, "roles": (USER, ASSISTANT)})
        return Briefing(prompt["system"], tuple(prompt["roles"]))

    @cached_property
    def score_names(self) -> list[str]:
        """The scores that every shard has in one version."""
        held = [set(entry.get("scores", BERTSCORE_ALONE).items()) for entry in self.manifest["shards"].values()]
        names = {name for name, _ in set.intersection(*held)} if held else set()
        if "bertscore" in names:
            names |= {"bertclick", "strict_click"} if CONSISTENT in names else {"bertclick"}
        has_reward = self.rule.terms and self.rule.terms.keys() <= names
        return ([REWARD] if has_reward else []) + sorted(names - {CONSISTENT, REWARD})

    def checked_score(self, name: str) -> str:
        if name not in self.score_names:
            hint = suggestion(name, self.score_names) if self.score_names else "Run `offrl generate` with a reward."
            raise UserError(f"{self.dataset.folder} has no score `{name}`. {hint}")
        return name

    def scores(self, reply: Candidate) -> dict[str, float | None]:
        """None for a reply that a judge did not rate."""
        known = named_scores(reply)
        rules = {name: RewardRule({name: 1}, self.rule.threshold) for name in FROM_BERTSCORE} | {REWARD: self.rule}
        if JUDGE in self.rule.terms and is_unrated(reply):  # training counts that as its lowest, which no row should
            del rules[REWARD]
        return {name: rules[name].reward(reply) if name in rules else known.get(name) for name in self.score_names}

    def merit(self, reply: Candidate, score: str | None) -> tuple[float, float]:
        """A key that sorts replies by a score. Likeness to the agent's reply breaks ties between clicks."""
        value = self.scores(reply)[score] if score else 0.0
        is_click = score == REWARD and self.rule.needs_encoder
        return float("-inf") if value is None else value, self.rule.score(reply) if is_click else 0.0

    def examples(self) -> Iterator[tuple[str, Example]]:
        """Each dialogue, with the split that a training job would give it."""
        shards = self.manifest["shards"]
        named = {name.rpartition("/")[0] or None for name in shards}
        splitter = Splitter(Data(path=self.dataset.folder.uri, **self.manifest.get("splits", {})), Cleaning())
        for name, entry in shards.items():
            given = name.rpartition("/")[0] or None
            for example in self.dataset.examples(name, entry["files"]):
                yield splitter.split_of(example.dialogue, given, named), example
