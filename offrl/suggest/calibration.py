"""Turns what is known of a reply into its chance of a click."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from offrl.data.dialogue import CHANCE, CLICK_LOGIT, Candidate

FIRST = "first"
BLANKS = "blanks"
_FLOOR = -40.0


def click_features(logprob: float, length: int, agreement: tuple[float, float], recurrences: int) -> dict[str, float]:
    """What is known about a reply before it is shown. None depends on the other replies, so nor does its confidence."""
    return {
        "logprob": max(_FLOOR, logprob),
        "root_probability": math.exp(logprob / 4),
        "token_probability": math.exp(logprob / length),
        "log_length": math.log(length),
        "near_agreement": math.log(0.02 + agreement[0]),
        "wide_agreement": math.log(0.02 + agreement[1]),
        "recurrences": math.log1p(recurrences),
    }


CLICK_FEATURES = (*click_features(0, 1, (0, 0), 0), FIRST, BLANKS)


@dataclass(frozen=True)
class Calibration:
    """A logistic regression of clicks on the features."""

    weights: dict[str, float]
    bias: float

    @classmethod
    def fit(cls, replies: Sequence[Mapping[str, float]], clicks: Sequence[bool]) -> "Calibration":
        from sklearn.linear_model import LogisticRegression

        if replies and CLICK_LOGIT in replies[0]:
            return OWN_CHANCES
        if len(set(clicks)) < 2:
            return cls({}, math.log((sum(clicks) + 0.5) / (len(clicks) - sum(clicks) + 0.5)))
        table = np.array([[reply[name] for name in CLICK_FEATURES] for reply in replies])
        centre = table.mean(0)
        spread = table.std(0) + 1e-3
        fitted = LogisticRegression(max_iter=1000).fit((table - centre) / spread, clicks)
        weights = fitted.coef_[0] / spread
        return cls(
            dict(zip(CLICK_FEATURES, weights.tolist(), strict=True)), float(fitted.intercept_[0] - weights @ centre)
        )

    def chance(self, reply: Mapping[str, float]) -> float:
        return (1 + math.tanh((self.bias + sum(weight * reply[name] for name, weight in self.weights.items())) / 2)) / 2

    def scored(self, reply: Candidate) -> Candidate:
        return replace(reply, measures=reply.measures | {CHANCE: self.chance(reply.measures)})


OWN_CHANCES = Calibration({CLICK_LOGIT: 1.0}, 0.0)
"""For a model that predicts clicks itself."""
