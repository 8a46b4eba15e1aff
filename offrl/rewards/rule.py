"""From what is known about a reply to its reward."""

from dataclasses import dataclass

from offrl.corpus.dialogue import LOGGED, Candidate


@dataclass(frozen=True)
class RewardRule:
    terms: dict[str, float]
    """The weights of `bertclick`, `bertscore` and users' functions."""
    threshold: float

    def _sum(self, candidate: Candidate, click: bool) -> float:
        if LOGGED in candidate.measures:
            return candidate.measures[LOGGED]
        known = dict(candidate.measures)
        if (score := candidate.bertscore) is not None:
            known |= {"bertscore": score, "bertclick": float(score > self.threshold) if click else score}
        return sum(weight * known[term] for term, weight in self.terms.items())

    def reward(self, candidate: Candidate) -> float:
        return self._sum(candidate, click=True)

    def score(self, candidate: Candidate) -> float:
        """The reward with BERTScore in place of the click, for methods that make their own cuts."""
        return self._sum(candidate, click=False)

    @property
    def functions(self) -> list[str]:
        return [term for term in self.terms if ":" in term]

    @property
    def needs_encoder(self) -> bool:
        return len(self.functions) < len(self.terms)
