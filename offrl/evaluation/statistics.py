"""Intervals and tests. Turns of one dialogue are alike, so whole dialogues are resampled."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Interval = dict[str, float]
_CELLS = 1 << 22


class Bootstrap:
    def __init__(self, dialogue_of_turn: Sequence[int], resamples: int, seed: int) -> None:
        _, self._owner, self._sizes = np.unique(dialogue_of_turn, return_inverse=True, return_counts=True)
        self._resamples, self._seed = resamples, seed

    def _means(self, columns: dict[str, Values]) -> dict[str, Values]:
        """Each column's mean over turns in each resample. Every call draws the same resamples."""
        count, random = len(self._sizes), np.random.default_rng(self._seed)
        sums = np.stack([np.bincount(self._owner, values) for values in columns.values()], 1)
        chunk, means = max(1, _CELLS // count), []
        for start in range(0, self._resamples, chunk):
            rows = min(chunk, self._resamples - start)
            drawn = random.integers(count, size=(rows, count)) + count * np.arange(rows)[:, None]
            weights = np.bincount(drawn.ravel(), minlength=rows * count).reshape(rows, count).astype(float)
            means.append(weights @ sums / (weights @ self._sizes)[:, None])
        return dict(zip(columns, np.concatenate(means).T, strict=True))

    def intervals(self, columns: dict[str, Values]) -> dict[str, Interval]:
        return {name: _interval(columns[name], means) for name, means in self._means(columns).items()}

    def differences(self, columns: dict[str, Values], others: dict[str, Values]) -> dict[str, Interval]:
        """Paired, with the two-sided bootstrap p-value for no difference."""
        gaps = {name: values - others[name] for name, values in columns.items()}
        return {name: _interval(gaps[name], means) | {"p": _p(means)} for name, means in self._means(gaps).items()}


def _interval(values: Values, means: Values) -> Interval:
    low, high = np.quantile(means, [0.025, 0.975])
    return {"mean": float(values.mean()), "low": float(low), "high": float(high)}


def _p(means: Values) -> float:
    return min(1.0, 2 * (1 + int(min((means <= 0).sum(), (means >= 0).sum()))) / (1 + len(means)))


def holm(p_values: dict[str, float]) -> dict[str, float]:
    """Adjusted so that the chance of any false win among them stays at the stated level."""
    adjusted, floor = {}, 0.0
    for place, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        adjusted[name] = floor = max(floor, min(1.0, (len(p_values) - place) * p_values[name]))
    return adjusted
