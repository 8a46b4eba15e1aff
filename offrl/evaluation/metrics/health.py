"""Warnings that a job's settings leave its methods nothing to learn from, or its report nothing to measure."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from offrl.data.dialogue import Candidate
from offrl.data.shards import Shard, examples_of

FEWEST_CLICKS = 10
_DIALOGUES = 500
_FEW_CLICKS = 0.02
_MANY_CUT_OFF = 0.2
_MORE_CLICKS = "Train the base model on more chats or for more base.epochs, or lower reward.threshold."


@dataclass(frozen=True)
class CandidateHealth:
    """The candidates of a stage's first dialogues."""

    candidates: list[Candidate]
    threshold: float

    @classmethod
    def of(cls, shards: Sequence[Shard], threshold: float) -> "CandidateHealth":
        examples = islice(examples_of(shards), _DIALOGUES)
        return cls([c for e in examples for turn in e.generated() for c in turn], threshold)

    @property
    def clicks(self) -> int | None:
        """How many candidates are clicks, or None if the reward needs no BERTScore."""
        scores = [candidate.bertscore for candidate in self.candidates if candidate.bertscore is not None]
        return sum(score > self.threshold for score in scores) if scores else None

    @property
    def cut_off(self) -> int:
        return sum(candidate.cut_off for candidate in self.candidates)

    def summary(self) -> str:
        """It quotes no reply, since logs are kept where chats are not."""
        clicks = "" if self.clicks is None else f"{self.clicks:,} are clicks and "
        return f"Of {len(self.candidates):,} candidates, {clicks}{self.cut_off:,} were cut off"

    def warnings(self) -> list[str]:
        total = len(self.candidates)
        found = []
        if self.clicks is not None and self.clicks < _FEW_CLICKS * total:
            found.append(
                f"Only {self.clicks:,} of {total:,} candidates are clicks, too few to learn from. {_MORE_CLICKS}"
            )
        if self.cut_off > _MANY_CUT_OFF * total:
            advice = "Raise context.max_new_tokens, or a teacher's own."
            found.append(f"{self.cut_off / total:.0%} of the candidates were cut off. {advice}")
        return found


def one_sided(shards: Sequence[Shard], score: Callable[[Candidate], float], cuts: Sequence[float]) -> str | None:
    """A warning, if a method that sorts replies by `cuts` finds the first dialogues' candidates all alike."""
    examples = islice(examples_of(shards), _DIALOGUES)
    scores = [score(candidate) for example in examples for turn in example.generated() for candidate in turn]
    if not scores or bisect_left(cuts, min(scores)) != bisect_left(cuts, max(scores)):
        return None
    passed = bisect_left(cuts, min(scores))
    side = f"above its `threshold`, {cuts[passed - 1]:g}" if passed else f"at or below its `threshold`, {cuts[0]:g}"
    return (
        f"every reply scores {side}, so the reward tells it nothing. The scores run from {min(scores):.3g} to "
        f"{max(scores):.3g}. Give the method a `threshold` between those."
    )


def few_clicks(count: int, whose: str, effect: str) -> list[str]:
    return [f"{whose} got {count} click(s), so {effect}. {_MORE_CLICKS}"] if count < FEWEST_CLICKS else []


def english_only(language: str) -> str:
    return (
        f"These chats are in `{language}`. The rules for names, dates and negation behind the strict click, stock "
        "replies and the guard read English only, as do the default model, reward.encoder and evaluate.perplexity."
    )
