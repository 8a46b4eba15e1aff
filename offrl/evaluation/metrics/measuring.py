"""From scored candidates to one value of each metric for each turn."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from offrl.data.dialogue import RANK_SCORE, Candidate, Example, by_conversation
from offrl.data.text.contradiction import contradiction
from offrl.evaluation.metrics.catalogue import NAMES
from offrl.evaluation.statistics import MetricColumns, Values
from offrl.rewards.rule import JUDGE, LEARNED, RewardRule


def main_metric(rule: RewardRule, has_bertscore: bool = True) -> str:
    """What decides the verdict: the job's reward, unless a selector or a judge, which can be gamed, has a part."""
    if has_bertscore and (LEARNED in rule.terms or JUDGE in rule.terms):
        return "bertclick"
    return next((name for name in NAMES if rule.terms == {name: 1}), "reward")


@dataclass(frozen=True)
class Measured:
    """One method's candidates on the held-out turns."""

    rule: RewardRule
    dialogue_of_turn: list[int]
    gold: list[str]
    candidates: list[list[Candidate]]

    @classmethod
    def of(cls, examples: Iterable[Example], rule: RewardRule) -> "Measured":
        turns = [(index, e.gold(turn[0]), turn) for index, e in by_conversation(examples) for turn in e.generated()]
        owners, gold, candidates = map(list, zip(*turns, strict=True))
        return cls(rule, owners, gold, candidates)

    @property
    def replies(self) -> list[str]:
        return [turn[0].text for turn in self.candidates]

    def grid(self, value: Callable[[Candidate], float | None]) -> Values:
        return np.array([[value(candidate) for candidate in turn] for turn in self.candidates], float)

    def measure(self, name: str) -> Values:
        return self.grid(lambda candidate: candidate.measures[name])

    @cached_property
    def scores(self) -> MetricColumns:
        """[turns, candidates] for each metric that the candidates have."""
        scores = {} if self.candidates[0][0].bertscore is None else self._by_bertscore()
        if main_metric(self.rule) == "reward" or JUDGE in self.rule.terms:
            scores["reward"] = self.grid(self.rule.reward)
        return scores | {name: self.measure(name) for name in NAMES if name in self.candidates[0][0].measures}

    def _by_bertscore(self) -> MetricColumns:
        bertscore = self.grid(lambda candidate: candidate.bertscore)
        clicks = (bertscore > self.rule.threshold).astype(float)
        strict = clicks.copy()
        for turn, rank in np.argwhere(clicks):
            strict[turn, rank] = not contradiction(self.candidates[turn][rank].text, self.gold[turn])
        return {"bertclick": clicks, "strict_click": strict, "bertscore": bertscore}

    def columns(self) -> MetricColumns:
        """The first candidate's metrics, and as `metric@k` the best among the first k."""
        columns = {name: grid[:, 0] for name, grid in self.scores.items()}
        for name, grid in self.scores.items():
            best = (np.fmin if name == "perplexity" else np.fmax).accumulate(grid, 1)
            columns |= {f"{name}@{k + 1}": best[:, k] for k in range(1, grid.shape[1])}
        return columns

    def clicks_among(self, count: int) -> Values:
        """Whether any of the first `count` candidates is a click."""
        return np.asarray(self.scores["bertclick"][:, :count].max(1))

    def picked(self) -> MetricColumns:
        """The metrics of the candidate that a ranker put first. Ties go to the earlier one."""
        picks = self.measure(RANK_SCORE).argmax(1)
        return {name: grid[np.arange(len(grid)), picks] for name, grid in self.scores.items()}

    def reference_picks(self) -> dict[str, MetricColumns]:
        """The expected value of a random pick, and the best that any ranker could do."""
        scores = self.scores.items()
        return {"random": {name: g.mean(1) for name, g in scores}, "oracle": {name: g.max(1) for name, g in scores}}
