"""The statistics of results.json, and the verdict that they support."""

from statistics import fmean, stdev
from typing import Any

import numpy as np

from offrl.config.job import BASE, BASELINES
from offrl.evaluation.measuring import Measured, main_metric
from offrl.evaluation.statistics import Bootstrap, Interval, Values, holm
from offrl.evaluation.text_metrics import diversity

NAMES = {"bertclick": "BERTClick", "bertscore": "BERTScore", "reward": "reward", "bleu": "BLEU", "meteor": "METEOR"}
_LEVEL = 0.05
_FEWEST_DIALOGUES = 10
"""With fewer, a percentile bootstrap is far too sure of itself."""

Columns = dict[str, Values]


def _span(gap: Interval) -> str:
    return f"{gap['mean']:+.3f}, 95% interval {gap['low']:+.3f} to {gap['high']:+.3f}"


def _verdict(values: Columns, metric: str, bootstrap: Bootstrap, dialogues: int) -> dict[str, Any]:
    """`values` holds the main metric for each label, averaged over seeds."""
    name, tried = NAMES[metric], [label for label in values if label not in (BASE, *BASELINES)]
    verdict: dict[str, Any] = {"metric": metric, "winner": None, "beat_tf": []}
    if not tried:
        return verdict | {"text": f"Only {BASE} was trained. Its {name} is {values[BASE].mean():.3f}."}
    if dialogues < _FEWEST_DIALOGUES:
        return verdict | {"text": f"No winner: {dialogues} held-out dialogue(s) are too few to compare methods on."}
    gains = bootstrap.differences({label: values[label] for label in tried}, dict.fromkeys(tried, values[BASE]))
    adjusted = holm({label: gain["p"] for label, gain in gains.items()})
    order = sorted(tried, key=lambda label: -gains[label]["mean"])
    verdict["beat_tf"] = better = [label for label in order if gains[label]["mean"] > 0 and adjusted[label] < _LEVEL]
    if not better:
        text = f"No method beats {BASE} on {name} by more than chance, allowing for {len(tried)} comparison(s). "
        return verdict | {"text": f"{text}The nearest is {order[0]} ({_span(gains[order[0]])})."}
    best = better[0]
    rivals = [label for label in values if label not in (best, BASE)]
    leads = bootstrap.differences(dict.fromkeys(rivals, values[best]), values)
    close = [label for label, lead in leads.items() if lead["low"] <= 0]
    text = f"{best} beats {BASE} on {name} ({_span(gains[best])})"
    if close:
        return verdict | {"text": f"{text}, but is not clearly ahead of {', '.join(close)}."}
    return verdict | {"winner": best, "text": f"{text}, and every other method."}


def _spread(columns: list[Columns]) -> dict[str, Any]:
    means = {name: [float(one[name].mean()) for one in columns] for name in columns[0] if name in NAMES}
    return {name: {"mean": fmean(each), "sd": stdev(each), "values": each} for name, each in means.items()}


def summarise(
    methods: dict[str, Measured], rankers: dict[str, Measured], repeats: dict[str, list[str]], resamples: int, seed: int
) -> dict[str, Any]:
    """`repeats` gives each trained method's label under each seed."""
    base = methods[BASE]
    bootstrap, metric = Bootstrap(base.dialogue_of_turn, resamples, seed), main_metric(base.rule)
    columns = {label: measured.columns() for label, measured in methods.items()}
    picks = {label: measured.picked() for label, measured in rankers.items()} | (
        next(iter(rankers.values())).reference_picks() if rankers else {}
    )
    groups = {BASE: [BASE], **repeats, **{label: [label] for label in BASELINES}}
    main = {label: np.mean([columns[one][metric] for one in group], 0) for label, group in groups.items()}
    trained = {label: main[label] for label in repeats}
    return {
        "verdict": _verdict(main, metric, bootstrap, len(set(base.dialogue_of_turn))),
        "methods": {label: bootstrap.intervals(found) for label, found in columns.items()},
        "differences": {
            label: bootstrap.differences(c, columns[BASE]) for label, c in columns.items() if label != BASE
        },
        "pairs": {
            label: bootstrap.differences(dict.fromkeys(trained, values), trained) for label, values in trained.items()
        },
        "diversity": {label: diversity(measured.replies) for label, measured in methods.items()}
        | {"(gold)": diversity(base.gold)},
        "rankers": {label: bootstrap.intervals(found) for label, found in picks.items()},
        "ranker_differences": {label: bootstrap.differences(found, columns[BASE]) for label, found in picks.items()},
        "seeds": {
            label: _spread([columns[one] for one in group]) for label, group in repeats.items() if len(group) > 1
        },
    }
