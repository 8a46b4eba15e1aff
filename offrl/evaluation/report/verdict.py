"""Which method won, in words."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from offrl.evaluation.metrics.catalogue import FEWEST_DIALOGUES, NAMES
from offrl.evaluation.schema import Verdict
from offrl.evaluation.seeds import over_seeds, to_settle
from offrl.evaluation.statistics import LEVEL, Bootstrap, Interval, MetricColumns, Values, in_words, with_holm


@dataclass(frozen=True)
class Contest:
    """Every label's main metric at each turn, under each of its seeds."""

    metric: str
    reference: str
    tried: list[str]
    """The methods that might win. Any other label is a baseline."""
    by_seed: dict[str, list[Values]]
    bootstrap: Bootstrap

    @cached_property
    def values(self) -> MetricColumns:
        return {label: np.mean(each, 0) for label, each in self.by_seed.items()}

    def _means(self, *labels: str) -> list[list[float]]:
        return [[float(np.nanmean(values)) for values in self.by_seed[label]] for label in labels]

    def intervals(self) -> dict[str, Interval]:
        found = self.bootstrap.intervals(self.values)
        return {label: over_seeds(interval, self._means(label)) for label, interval in found.items()}

    def leads(self, label: str, others: list[str]) -> dict[str, Interval]:
        """By how much one label is above each of the others."""
        gaps = self.bootstrap.differences(dict.fromkeys(others, self.values[label]), self.values)
        return {o: gap if o == label else over_seeds(gap, self._means(label, o)) for o, gap in gaps.items()}

    @cached_property
    def gains(self) -> dict[str, Interval]:
        """Each method's lead over the reference."""
        return with_holm({label: self.leads(label, [self.reference])[self.reference] for label in self.tried})

    def _close_call(self, first: str, second: str) -> str:
        gap = self.leads(first, [second])[second]
        if gap["low"] > 0:
            return ""
        means = self._means(first, second)
        more = to_settle(gap, means, self.bootstrap.dialogues)
        if more is None:
            return " A gap so small cannot be settled with under 100 seeds and 100 times the dialogues."
        seeds = f"{more[0]} more seed(s) and " if max(map(len, means)) > 1 else ""
        return f" If that gap is real, about {seeds}{more[1]:,} more held-out dialogues would settle it."

    def _remarks(self, order: list[str]) -> str:
        """The best against the next best, any baseline that is above both, and what the intervals leave out."""
        best, rival = [*order, self.reference][:2]
        text = f" {best} less {rival} is {in_words(self.leads(best, [rival])[rival])}." if order[1:] else ""
        text += self._close_call(best, rival)
        baselines = [label for label in self.values if label not in (*order, self.reference)]
        top = max(np.nanmean(self.values[label]) for label in (best, self.reference))
        if above := [label for label in baselines if np.nanmean(self.values[label]) > top]:
            text += f" {' and '.join(above)}, which this job did not train, scored above every model that it did."
        if all(len(self.by_seed[label]) == 1 for label in order):
            text += " Each method ran with one seed, so the spread between seeds is left out."
        return text

    def verdict(self) -> Verdict:
        name = NAMES[self.metric]
        reference = self.reference
        gains = self.gains
        verdict = Verdict(metric=self.metric, reference=reference, winner=None, beat_tf=[], text="")
        if not gains:
            verdict["text"] = f"Only {reference} was trained. Its {name} is {self.values[reference].mean():.3f}."
            return verdict
        if self.bootstrap.dialogues < FEWEST_DIALOGUES:
            verdict["text"] = (
                f"No winner: {self.bootstrap.dialogues} held-out dialogue(s) are too few to compare methods on."
            )
            return verdict
        order = sorted(gains, key=lambda label: -gains[label]["mean"])
        better = verdict["beat_tf"] = [
            each for each in order if gains[each]["mean"] > 0 and gains[each]["holm_p"] < LEVEL
        ]
        if not better:
            text = (
                f"No method beats {reference} on {name} by more than chance, allowing for {len(gains)} comparison(s)."
            )
            text += f" The nearest is {order[0]} ({in_words(gains[order[0]])})."
        else:
            best = better[0]
            rivals = [label for label in self.values if label not in (best, reference)]
            close = [label for label, lead in self.leads(best, rivals).items() if lead["low"] <= 0]
            text = f"{best} beats {reference} on {name} ({in_words(gains[best])})"
            if close:
                text += f", but is not clearly ahead of {', '.join(close)}."
            else:
                text += ", and every other method." if rivals else "."
                verdict["winner"] = best
        verdict["text"] = text + self._remarks(order)
        return verdict


def standing(results: Mapping[str, Any], label: str) -> str | None:
    """Whether a method is `better` or `worse` than the reference. None if neither is clear."""
    gain = results["tests"][label]
    if results["setup"]["dialogues"] < FEWEST_DIALOGUES or gain["holm_p"] >= LEVEL:
        return None
    return "better" if gain["mean"] > 0 else "worse"
