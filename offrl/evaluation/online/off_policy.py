"""The click rate that other lists would have had, from a log of drawn ones (Dudík et al. 2011, Kiyohara et al. 2022).

An agent takes at most one reply, and reads from the top. So a click is weighted by the list up to its place.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import eq
from typing import Any

import numpy as np

from offrl.core.storage.stage import stable_seed
from offrl.data.text.words import likeness, wording_key
from offrl.evaluation.statistics import Values
from offrl.suggest.exploring import prefix_probabilities

_FOLDS = 4
_ROUNDING = 0.005
"""Confidences are logged to two places."""


@dataclass(frozen=True)
class Draw:
    """A list that was shown, the pool that it came from, and the agent's choice."""

    conversation: str
    pool: Sequence[str]
    """In the live model's own order."""
    confidences: Sequence[float | None]
    weights: Sequence[float] | None
    """None if the server did not explore."""
    shown: Sequence[int]
    used: int | None
    length: int
    """The most suggestions that could have been shown."""

    @cached_property
    def _places(self) -> dict[str, int]:
        backwards = list(enumerate(self.pool))[::-1]
        return {wording_key(text): place for place, text in backwards} | {text: place for place, text in backwards}

    def places_of(self, texts: Sequence[str]) -> list[int | None]:
        """Each text's index in the pool, ignoring letter case and punctuation."""
        places: list[int | None] = []
        for text in texts:
            place = self._places.get(text, self._places.get(wording_key(text)))
            places.append(None if place in places else place)
        return places

    def probabilities(self, texts: Sequence[str]) -> list[float]:
        """For each place, the chance that the server would have shown this list up to there."""
        places = self.places_of(texts)
        if self.weights is None:
            return [float(places[: end + 1] == list(range(end + 1))) for end in range(len(texts))]
        known = [place for place in places[: places.index(None) if None in places else None] if place is not None]
        return prefix_probabilities(self.weights, known) + [0.0] * (len(texts) - len(known))

    def features(self, texts: Sequence[str]) -> list[list[float]]:
        """The click model's inputs. A reply from outside the pool counts as ranked last."""
        known = [each or 0.0 for each in self.confidences]
        rows = []
        for index, (text, place) in enumerate(zip(texts, self.places_of(texts), strict=True)):
            confidence = min(known, default=0.0) if place is None else known[place]
            odds = (confidence + _ROUNDING) / (1 - confidence + _ROUNDING)
            rank = len(self.pool) if place is None else place
            repeats = max((likeness(text, earlier) for earlier in texts[:index]), default=0.0)
            rows.append([math.log(odds), math.log1p(rank), math.log1p(index), repeats, math.log1p(len(text))])
        return rows


def doubly_robust(predicted: Values, weights: Values, clicks: Values) -> Values:
    """What a click model expects, corrected where the log shows the same choice."""
    return predicted + weights * (clicks - predicted)


def effective_sample_size(weights: Values) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum()) if weights.any() else 0.0


@dataclass(frozen=True)
class Counterfactual:
    """A model's estimated clicks and their weights, as [turns, places] with zeros past a list's end."""

    clicks: Values
    weights: Values
    listed: Any
    supported: Any
    """Whether the server could have shown the list up to there."""

    @property
    def click_rates(self) -> Values:
        return np.asarray(self.clicks.sum(1))

    @property
    def least_click_rates(self) -> Values:
        """The lower bound, in which no suggestion outside the log's support is clicked."""
        return np.asarray((self.clicks * self.supported).sum(1))

    @property
    def most_click_rates(self) -> Values:
        """The upper bound, in which every list with a suggestion outside the log's support is clicked."""
        return np.asarray(np.where((self.listed & ~self.supported).any(1), 1.0, self.click_rates))

    def diagnostics(self) -> dict[str, float]:
        """Support and weight statistics. The effective sample is the least over the places that most lists reach."""
        reached = self.listed.sum(0)
        places = self.weights.T[reached >= reached.max() / 2]
        return {
            "unsupported_share": float(1 - self.supported.sum() / self.listed.sum()) if self.listed.any() else 0.0,
            "effective_sample_size": min(map(effective_sample_size, places)),
            "mean_weight": float(self.weights.sum() / max(1, self.supported.sum())),
            "largest_weight": float(self.weights.max()),
        }


class ClickEstimator:
    """Holds a log's draws, and for each fold of its conversations a click model that was fitted on the others."""

    def __init__(self, draws: Sequence[Draw]) -> None:
        self._draws = draws
        folds = {name: stable_seed("replay", name) % _FOLDS for name in {draw.conversation for draw in draws}}
        self._folds = np.array([folds[draw.conversation] for draw in draws])
        self._width = max(draw.length for draw in draws)
        self._clicks = self._padded([[place == draw.used for place in range(len(draw.shown))] for draw in draws])
        shown = [[draw.pool[index] for index in draw.shown] for draw in draws]
        features = self._features(shown)
        read = self._padded([[True] * len(texts) for texts in shown]) * (self._clicks.cumsum(1) - self._clicks == 0)
        others = ((read > 0) & (self._folds != fold)[:, None] for fold in range(_FOLDS))
        self._models = [_fitted(features[rows], self._clicks[rows]) for rows in others]

    def _padded(self, rows: Sequence[Sequence[float]]) -> Values:
        return np.array([[*row, *[0.0] * (self._width - len(row))] for row in rows], float)

    def _features(self, lists: Sequence[Sequence[str]]) -> Values:
        rows = (draw.features(texts) for draw, texts in zip(self._draws, lists, strict=True))
        return np.array([own + [[0.0] * 5] * (self._width - len(own)) for own in rows])

    def _predicted(self, lists: Sequence[Sequence[str]], listed: Values) -> Values:
        """The chance of a click at each place: that it is accepted, and that none above it was."""
        weights, bias = (np.array(part)[self._folds] for part in zip(*self._models, strict=True))
        accepted = listed / (1 + np.exp(-np.einsum("tpf,tf->tp", self._features(lists), weights) - bias[:, None]))
        passed = np.cumprod(1 - accepted, 1)
        return np.asarray(accepted * np.hstack([np.ones((len(accepted), 1)), passed[:, :-1]]))

    def of(self, lists: Sequence[Sequence[str]]) -> Counterfactual:
        """Estimates the clicks on `lists`, which a model would have shown at each draw."""
        lists = [texts[: draw.length] for draw, texts in zip(self._draws, lists, strict=True)]
        listed = self._padded([[1.0] * len(texts) for texts in lists])
        pairs = list(zip(self._draws, lists, strict=True))
        probabilities = self._padded([draw.probabilities(texts) for draw, texts in pairs])
        same = self._padded([list(map(eq, draw.places_of(texts), draw.shown)) for draw, texts in pairs]).cumprod(1)
        weights = np.divide(same, probabilities, out=np.zeros_like(same), where=probabilities > 0)
        clicks = doubly_robust(self._predicted(lists, listed), weights, self._clicks)
        return Counterfactual(clicks, weights, listed > 0, probabilities > 0)


def _fitted(features: Values, clicks: Values) -> tuple[Values, float]:
    from sklearn.linear_model import LogisticRegression

    if len(set(clicks)) < 2:
        return np.zeros(features.shape[1]), math.log((clicks.sum() + 0.5) / (len(clicks) - clicks.sum() + 0.5))
    model = LogisticRegression(solver="newton-cholesky").fit(features, clicks)
    return model.coef_[0], float(model.intercept_[0])
