"""Intervals and tests. Turns of one dialogue are alike, so whole dialogues are resampled."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from offrl.evaluation.schema import Interval

Values = NDArray[np.float64]
"""One for each turn; NaN where a turn has none."""
MetricColumns = dict[str, Values]
LEVEL = 0.05
POWER = 0.8
_CELLS = 1 << 22


class Bootstrap:
    """Intervals and paired tests that resample whole dialogues."""

    def __init__(self, dialogue_of_turn: Sequence[int], resamples: int, seed: int) -> None:
        self._owner = np.unique(dialogue_of_turn, return_inverse=True)[1]
        self.dialogues = len(set(dialogue_of_turn))
        self._resamples = resamples
        self._seed = seed

    def _means(self, columns: MetricColumns) -> MetricColumns:
        """Each column's mean over turns in each resample. Every call draws the same resamples."""
        columns = {name: values for name, values in columns.items() if not np.isnan(values).all()}
        if not columns:
            return {}
        count = self.dialogues
        random = np.random.default_rng(self._seed)
        sums = np.stack([np.bincount(self._owner, np.nan_to_num(values)) for values in columns.values()], 1)
        sizes = np.stack([np.bincount(self._owner, ~np.isnan(values)) for values in columns.values()], 1)
        chunk = max(1, _CELLS // count)
        means = []
        for start in range(0, self._resamples, chunk):
            rows = min(chunk, self._resamples - start)
            drawn = random.integers(count, size=(rows, count)) + count * np.arange(rows)[:, None]
            weights = np.bincount(drawn.ravel(), minlength=rows * count).reshape(rows, count).astype(float)
            with np.errstate(invalid="ignore"):
                means.append(weights @ sums / (weights @ sizes))
        return {name: each[~np.isnan(each)] for name, each in zip(columns, np.concatenate(means).T, strict=True)}

    def intervals(self, columns: MetricColumns) -> dict[str, Interval]:
        """Each column's mean and interval. A column with no value has no entry."""
        return {name: _interval(columns[name], means) for name, means in self._means(columns).items()}

    def among(self, chosen: NDArray[np.bool_], columns: MetricColumns) -> dict[str, Interval]:
        return self.intervals({name: np.where(chosen, values, np.nan) for name, values in columns.items()})

    def differences(self, columns: MetricColumns, others: MetricColumns) -> dict[str, Interval]:
        """Paired differences, with two-sided p-values and the smallest one detectable at 80% power."""
        gaps = {name: values - others[name] for name, values in columns.items() if name in others}
        return {
            name: _interval(gaps[name], means)
            | {"p": _p(means), "t_test_p": t_test(gaps[name]), "detectable": _detectable(gaps[name], means)}
            for name, means in self._means(gaps).items()
        }


def _interval(values: Values, means: Values) -> Interval:
    low, high = np.quantile(means, [LEVEL / 2, 1 - LEVEL / 2])
    return {"mean": float(np.nanmean(values)), "low": float(low), "high": float(high)}


def _detectable(gaps: Values, means: Values) -> float:
    """The smallest detectable gap. For clicks it has a floor, as a gain d on n turns has an error of √(d / n)."""
    errors = float(stats.norm.ppf(1 - LEVEL / 2) + stats.norm.ppf(POWER))
    known = gaps[~np.isnan(gaps)]
    least = min(1.0, errors**2 / len(known)) if np.isin(known, (-1, 0, 1)).all() else 0.0
    return max(least, errors * float(means.std()))


def _p(means: Values) -> float:
    return min(1.0, 2 * (1 + int(min((means <= 0).sum(), (means >= 0).sum()))) / (1 + len(means)))


def t_test(gaps: Values) -> float:
    """The paper's test. It takes turns to be independent, which they are not."""
    gaps = gaps[~np.isnan(gaps)]
    if len(gaps) < 2 or not gaps.any():
        return 1.0
    return 0.0 if np.ptp(gaps) < 1e-12 else float(stats.ttest_1samp(gaps, 0).pvalue)


def holm(p_values: dict[str, float]) -> dict[str, float]:
    """Adjusts p-values so that the chance of any false win among them stays at the stated level."""
    adjusted = {}
    floor = 0.0
    for place, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        adjusted[name] = floor = max(floor, min(1.0, (len(p_values) - place) * p_values[name]))
    return adjusted


def with_holm(gaps: dict[str, Interval]) -> dict[str, Interval]:
    adjusted = holm({label: gap["p"] for label, gap in gaps.items()})
    return {label: gap | {"holm_p": adjusted[label]} for label, gap in gaps.items()}


def in_words(gap: Interval) -> str:
    return f"{gap['mean']:+.3f}, 95% interval {gap['low']:+.3f} to {gap['high']:+.3f}"


def auc(scores: Values, good: Any) -> float:
    """The chance that a good case scores above a bad one. NaN without both."""
    wins = int(good.sum())
    if not 0 < wins < len(good):
        return np.nan
    return float((stats.rankdata(scores)[good].sum() - wins * (wins + 1) / 2) / (wins * (len(good) - wins)))
