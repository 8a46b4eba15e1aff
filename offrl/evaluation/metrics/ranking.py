"""How well scores pick the right responses of a group, and how well they predict clicks."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offrl.core.errors import UserError
from offrl.data.dialogue import LOGGED, RANK_SCORE, Candidate, Dialogue, Example, by_conversation
from offrl.evaluation.statistics import MetricColumns, Values, auc
from offrl.models.tokens.pairs import spoken_before

_DEPTHS = (1, 2, 5)
_BANDS = (0.1, 0.2, 0.4, 0.6)


def order(scores: Sequence[float], right: Sequence[bool]) -> list[int]:
    """Indices by falling score. Wrong responses win ties, or a constant model could look perfect."""
    return np.lexsort((np.array(right), -np.nan_to_num(scores, nan=-np.inf))).tolist()


def ranking_metrics(scores: Sequence[float], right: Sequence[bool]) -> dict[str, float]:
    """One group's metrics. A depth that covers the whole group is NaN, since any model would score 1."""
    depths = {depth: 1.0 if depth < len(right) else np.nan for depth in _DEPTHS}
    ranks = 1 + np.flatnonzero(np.array(right)[order(scores, right)])
    return {
        **{f"r10_{depth}": known * float(ranks[0] <= depth) for depth, known in depths.items()},
        "r2_1": float(scores[list(right).index(True)] > scores[list(right).index(False)]),
        "p_1": float(ranks[0] == 1),
        "mrr": float(1 / ranks[0]),
        "map": float(np.mean(np.arange(1, len(ranks) + 1) / ranks)),
        **{f"recall_{depth}": known * float(np.mean(ranks <= depth)) for depth, known in depths.items()},
    }


def _right(group: Sequence[Candidate]) -> list[bool]:
    return [candidate.measures[LOGGED] > 0.5 for candidate in group]


@dataclass
class Groups:
    """One method's scored groups: those that can be ranked, and counts of the rest."""

    turns: list[tuple[int, Dialogue, int]] = field(default_factory=list)
    candidates: list[list[Candidate]] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, examples: Iterable[Example]) -> "Groups":
        groups = cls()
        for number, example in by_conversation(examples):
            for turn, found in example.by_turn().items():
                right = _right(found)
                context = spoken_before(example.dialogue.messages, turn)
                faults = {"an empty context": not context, "no positive": not any(right), "no negative": all(right)}
                if fault := next((name for name, has in faults.items() if has), None):
                    groups.dropped[f"groups with {fault}"] += 1
                else:
                    groups.turns.append((number, example.dialogue, turn))
                    groups.candidates.append(found)
        return groups

    def checked(self, place: str) -> "Groups":
        if not self.turns:
            dropped = ", ".join(f"{count:,} {name}" for name, count in self.dropped.items())
            raise UserError(f"{place} has no group with both a right and a wrong response to rank ({dropped}).")
        return self

    def _scored(self) -> list[tuple[list[float], list[bool]]]:
        return [([c.measures[RANK_SCORE] for c in group], _right(group)) for group in self.candidates]

    def columns(self) -> MetricColumns:
        rows = [ranking_metrics(*group) for group in self._scored()]
        return {name: np.array([row[name] for row in rows]) for name in rows[0]} if rows else {}

    def picks(self) -> list[str]:
        return [group[order(*scored)[0]].text for group, scored in zip(self.candidates, self._scored(), strict=True)]

    def of_positives(self, measure: str) -> Values:
        """A measure of each group's first right response."""
        return np.array([group[_right(group).index(True)].measures[measure] for group in self.candidates])

    def of_all(self, measure: str) -> Values:
        return np.array([candidate.measures[measure] for group in self.candidates for candidate in group])


def calibration_bands(chances: Values, clicks: Values) -> list[dict[str, float]]:
    bands = np.digitize(chances, _BANDS)
    return [
        {"suggestions": int(inside.sum()), "confidence": chances[inside].mean(), "clicks": clicks[inside].mean()}
        for band in range(len(_BANDS) + 1)
        if (inside := bands == band).any()
    ]


def as_a_reward(chances: Values, clicks: Values) -> dict[str, Any]:
    bands = calibration_bands(chances, clicks)
    error = sum(band["suggestions"] * abs(band["confidence"] - band["clicks"]) for band in bands) / len(clicks)
    area = auc(chances, clicks > 0) if 0 < clicks.mean() < 1 else None
    return {"auc": area, "calibration_error": float(error), "calibration": bands}
