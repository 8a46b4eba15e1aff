"""From what is known about a reply to its reward."""

import math
from dataclasses import dataclass

from offrl.data.dialogue import LOGGED, Candidate
from offrl.rewards.returns import Returns

CONSISTENT = "offrl.data.text.contradiction:consistent"
"""The stored name of the measure behind `strict_click`. It is only a key, and stays if the code moves."""
LEARNED = "learned"
JUDGE = "judge"
FROM_BERTSCORE = {"bertclick", "bertscore", "strict_click"}


def is_unrated(candidate: Candidate) -> bool:
    """Whether the judge was asked and gave no rating. That counts as its lowest, so no model gains by it."""
    return math.isnan(candidate.measures.get(JUDGE, 0.0))


def named_scores(candidate: Candidate) -> dict[str, float]:
    """The numbers that a reply has, by the name that a job gives each."""
    scores = {} if candidate.bertscore is None else {"bertscore": candidate.bertscore}
    return scores | {name: n for name, n in candidate.measures.items() if name != CONSISTENT and not math.isnan(n)}


@dataclass(frozen=True)
class RewardRule:
    """Turns a candidate's stored scores into its reward."""

    terms: dict[str, float]
    """The weights of built-in rewards and users' functions."""
    threshold: float
    returns: Returns | None = None
    """For the methods that learn from a whole conversation's outcome."""
    has_own_scale: bool = False
    """The reward is not BERTScore's and the job gave no threshold, so the click's says nothing of a good reply."""

    @property
    def cut(self) -> float | None:
        """The score that a good reply is above. None leaves it to the candidates' own scores."""
        return None if self.has_own_scale else self.threshold

    def _sum(self, candidate: Candidate, click: bool) -> float:
        if LOGGED in candidate.measures:
            return candidate.measures[LOGGED]
        known = dict(candidate.measures)
        if is_unrated(candidate):
            known[JUDGE] = 0.0
        score = candidate.bertscore
        if score is not None:
            known |= {"bertscore": score, "bertclick": float(score > self.threshold) if click else score}
            known["strict_click"] = known["bertclick"] if known.get(CONSISTENT) else min(0, known["bertclick"])
        return sum(weight * known[term] for term, weight in self.terms.items())

    def reward(self, candidate: Candidate) -> float:
        return self._sum(candidate, click=True)

    def score(self, candidate: Candidate) -> float:
        """The reward with BERTScore in place of the click, for methods that make their own cuts."""
        return self._sum(candidate, click=False)

    @property
    def functions(self) -> list[str]:
        """The names of the user's own reward functions."""
        return [term for term in self.terms if ":" in term]

    @property
    def needs_encoder(self) -> bool:
        return bool(FROM_BERTSCORE & self.terms.keys())

    @property
    def needs_gold(self) -> bool:
        return list(self.terms) != [LEARNED]
