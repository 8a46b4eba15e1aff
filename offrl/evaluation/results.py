"""The statistics of results.json, and the verdict that they support."""

from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import numpy as np

from offrl.config.job import BASELINES
from offrl.evaluation.breakdowns import histograms, slices, survival
from offrl.evaluation.metrics import NAMES
from offrl.evaluation.statistics import LEVEL, Bootstrap, Columns, Interval, holm
from offrl.evaluation.text_metrics import diversity
from offrl.evaluation.turns import Turns

FEWEST_DIALOGUES = 10
"""With fewer, a percentile bootstrap is far too sure of itself."""


@dataclass(frozen=True)
class Contest:
    metric: str
    reference: str
    """The label that every other is compared with."""
    tried: dict[str, list[str]]
    """Each method that might win, with its label under each seed."""
    resamples: int
    seed: int

    def bootstrap(self, turns: Turns) -> Bootstrap:
        return Bootstrap(turns.about["dialogue"], self.resamples, self.seed)


def _span(gap: Interval) -> str:
    return f"{gap['mean']:+.3f}, 95% interval {gap['low']:+.3f} to {gap['high']:+.3f}"


def _verdict(values: Columns, gains: dict[str, Interval], contest: Contest, bootstrap: Bootstrap) -> dict[str, Any]:
    """`values` holds the main metric for each label, averaged over seeds."""
    name, reference = NAMES[contest.metric], contest.reference
    verdict: dict[str, Any] = {"metric": contest.metric, "reference": reference, "winner": None, "beat_tf": []}
    if not gains:
        return verdict | {"text": f"Only {reference} was trained. Its {name} is {values[reference].mean():.3f}."}
    if (count := bootstrap.dialogues) < FEWEST_DIALOGUES:
        return verdict | {"text": f"No winner: {count} held-out dialogue(s) are too few to compare methods on."}
    order = sorted(gains, key=lambda label: -gains[label]["mean"])
    verdict["beat_tf"] = better = [one for one in order if gains[one]["mean"] > 0 and gains[one]["holm_p"] < LEVEL]
    if not better:
        text = f"No method beats {reference} on {name} by more than chance, allowing for {len(gains)} comparison(s). "
        return verdict | {"text": f"{text}The nearest is {order[0]} ({_span(gains[order[0]])})."}
    best = better[0]
    rivals = [label for label in values if label not in (best, reference)]
    leads = bootstrap.differences(dict.fromkeys(rivals, values[best]), values)
    close = [label for label, lead in leads.items() if lead["low"] <= 0]
    text = f"{best} beats {reference} on {name} ({_span(gains[best])})"
    if close:
        return verdict | {"text": f"{text}, but is not clearly ahead of {', '.join(close)}."}
    return verdict | {"winner": best, "text": f"{text}{', and every other method' * bool(rivals)}."}


def _spread(columns: list[Columns]) -> dict[str, Any]:
    names = [name for name in columns[0] if name in NAMES and not any(np.isnan(one[name]).all() for one in columns)]
    means = {name: [float(np.nanmean(one[name])) for one in columns] for name in names}
    return {name: {"mean": fmean(each), "sd": stdev(each), "values": each} for name, each in means.items()}


def _warnings(differences: dict[str, Any]) -> list[str]:
    return [
        f"{label} raises the learned reward ({gaps['learned']['mean']:+.3f}) while its BERTClick falls "
        f"({gaps['bertclick']['mean']:+.3f}), so it may be exploiting the selector."
        for label, gaps in differences.items()
        if label not in BASELINES and "learned" in gaps and gaps["learned"]["mean"] > 0 > gaps["bertclick"]["mean"]
    ]


def summarise(turns: Turns, contest: Contest) -> dict[str, Any]:
    bootstrap, columns, reference = contest.bootstrap(turns), turns.columns, contest.reference
    repeats = {one for group in contest.tried.values() for one in group}
    groups = {label: [label] for label in columns if label not in repeats} | contest.tried
    main = {label: np.mean([columns[one][contest.metric] for one in group], 0) for label, group in groups.items()}
    tried = {label: main[label] for label in contest.tried}
    gains = bootstrap.differences(tried, dict.fromkeys(tried, main[reference]))
    for label, adjusted in holm({label: gain["p"] for label, gain in gains.items()}).items():
        gains[label]["holm_p"] = adjusted
    gaps = {label: bootstrap.differences(c, columns[reference]) for label, c in columns.items() if label != reference}
    return {
        "verdict": _verdict(main, gains, contest, bootstrap),
        "warnings": _warnings(gaps),
        "methods": {label: bootstrap.intervals(found) for label, found in columns.items()},
        "differences": gaps,
        "main": bootstrap.intervals(main),
        "tests": gains,
        "pairs": {label: bootstrap.differences(dict.fromkeys(tried, values), tried) for label, values in tried.items()},
        "seeds": {label: _spread([columns[one] for one in group]) for label, group in groups.items() if group[1:]},
        "diversity": {
            label: diversity(each) for label, each in (turns.replies | {"(gold)": turns.about["gold"]}).items()
        },
        "empty_replies": {label: sum(not text.strip() for text in each) for label, each in turns.replies.items()},
        "strict": survival(columns, reference),
        "histograms": histograms(columns),
        "slices": slices(turns, main, bootstrap),
    }
