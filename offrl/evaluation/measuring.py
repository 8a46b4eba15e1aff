"""From scored candidates to one value of each metric for each turn."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from offrl.corpus.dialogue import RANK_SCORE, Candidate, Example
from offrl.evaluation.statistics import Values
from offrl.evaluation.text_metrics import bleu, meteor
from offrl.rewards.rule import RewardRule


def main_metric(rule: RewardRule) -> str:
    """The one that the job optimises, and that decides the verdict."""
    return next((name for name in ("bertclick", "bertscore") if rule.terms == {name: 1}), "reward")


@dataclass(frozen=True)
class Measured:
    """One method's candidates on the held-out turns."""

    rule: RewardRule
    dialogue_of_turn: list[int]
    gold: list[str]
    candidates: list[list[Candidate]]

    @classmethod
    def of(cls, examples: Iterable[Example], rule: RewardRule) -> "Measured":
        turns = [(index, e.gold(turn[0]), turn) for index, e in enumerate(examples) for turn in e.generated()]
        owners, gold, candidates = map(list, zip(*turns, strict=True))
        return cls(rule, owners, gold, candidates)

    @property
    def replies(self) -> list[str]:
        return [turn[0].text for turn in self.candidates]

    def _grid(self, value: Callable[[Candidate], float | None]) -> Values:
        return np.array([[value(candidate) for candidate in turn] for turn in self.candidates], float)

    def _scores(self) -> dict[str, Values]:
        """[turns, candidates] for each metric that every candidate has."""
        bertscore = self._grid(lambda candidate: candidate.bertscore)
        scores = {"bertclick": (bertscore > self.rule.threshold).astype(float), "bertscore": bertscore}
        return scores | ({"reward": self._grid(self.rule.reward)} if main_metric(self.rule) == "reward" else {})

    def columns(self) -> dict[str, Values]:
        """Of the first candidate; `metric@k` is the best among the first k."""
        scores, pairs = self._scores(), list(zip(self.replies, self.gold, strict=True))
        columns = {name: grid[:, 0] for name, grid in scores.items()}
        columns |= {metric.__name__: np.array([metric(*pair) for pair in pairs]) for metric in (bleu, meteor)}
        return columns | {
            f"{name}@{k}": g[:, :k].max(1) for name, g in scores.items() for k in range(2, g.shape[1] + 1)
        }

    def clicks_among(self, count: int) -> Values:
        """Whether any of the first `count` candidates is a click."""
        return np.asarray(self._scores()["bertclick"][:, :count].max(1))

    def picked(self) -> dict[str, Values]:
        """Of the candidate that a ranker put first; ties go to the earlier one."""
        picks = self._grid(lambda candidate: candidate.measures[RANK_SCORE]).argmax(1)
        return {name: grid[np.arange(len(grid)), picks] for name, grid in self._scores().items()}

    def reference_picks(self) -> dict[str, dict[str, Values]]:
        """The expected value of a random pick, and the best that any ranker could do."""
        scores = self._scores().items()
        return {"random": {name: g.mean(1) for name, g in scores}, "oracle": {name: g.max(1) for name, g in scores}}
