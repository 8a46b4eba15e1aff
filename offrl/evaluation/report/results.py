"""The statistics of results.json, and the verdict that they support."""

from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import numpy as np

from offrl.core.config.labels import BASELINES
from offrl.core.storage.stage import FORMAT
from offrl.evaluation.metrics.breakdowns import histograms, slices, survival
from offrl.evaluation.metrics.catalogue import FEWEST_DIALOGUES, NAMES
from offrl.evaluation.metrics.text_metrics import diversity
from offrl.evaluation.report.verdict import Contest
from offrl.evaluation.schema import Results
from offrl.evaluation.statistics import Bootstrap, MetricColumns
from offrl.evaluation.turns import Turns


@dataclass(frozen=True)
class Comparison:
    """Which models are tested against which, and on what metric."""

    metric: str
    reference: str
    """The label that every other is compared with."""
    tried: dict[str, list[str]]
    """Each method that might win, with its label under each seed."""
    resamples: int
    seed: int

    def bootstrap(self, turns: Turns) -> Bootstrap:
        return Bootstrap(turns.about["dialogue"], self.resamples, self.seed)


def _spread(columns: list[MetricColumns]) -> dict[str, Any]:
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


def _losses(differences: dict[str, Any], comparison: Comparison) -> list[str]:
    """Warns of methods that are clearly worse on a metric other than the verdict's."""
    warnings = []
    for label in comparison.tried:
        gaps = differences.get(label, {})
        names = {name: NAMES[name] for name in gaps if name in NAMES and name not in (comparison.metric, "perplexity")}
        lists = [name for name in gaps if name.startswith(f"{comparison.metric}@")]
        names |= {name: f"the best of {name.partition('@')[2]} replies" for name in lists[-1:]}
        worse = [f"{title} ({gaps[name]['mean']:+.3f})" for name, title in names.items() if gaps[name]["high"] < 0]
        if worse:
            warnings.append(f"{label} is clearly worse than {comparison.reference} on {', '.join(worse)}.")
    return warnings


def summarise(turns: Turns, comparison: Comparison) -> Results:
    bootstrap = comparison.bootstrap(turns)
    columns = turns.columns
    reference = comparison.reference
    repeats = {one for group in comparison.tried.values() for one in group}
    groups = {label: [label] for label in columns if label not in repeats} | comparison.tried
    by_seed = {label: [columns[one][comparison.metric] for one in group] for label, group in groups.items()}
    contest = Contest(comparison.metric, reference, list(comparison.tried), by_seed, bootstrap)
    gaps = {label: bootstrap.differences(c, columns[reference]) for label, c in columns.items() if label != reference}
    return {
        "format": FORMAT,
        "verdict": contest.verdict(),
        "warnings": _warnings(gaps) + (_losses(gaps, comparison) if bootstrap.dialogues >= FEWEST_DIALOGUES else []),
        "methods": {label: bootstrap.intervals(found) for label, found in columns.items()},
        "differences": gaps,
        "main": contest.intervals(),
        "tests": contest.gains,
        "pairs": {label: contest.leads(label, contest.tried) for label in contest.tried},
        "seeds": {label: _spread([columns[one] for one in group]) for label, group in groups.items() if group[1:]},
        "diversity": {
            label: diversity(each) for label, each in (turns.replies | {"(gold)": turns.about["gold"]}).items()
        },
        "empty_replies": {label: sum(not text.strip() for text in each) for label, each in turns.replies.items()},
        "strict": survival(columns, reference),
        "histograms": histograms(columns),
        "slices": slices(turns, contest.values, bootstrap),
    }
