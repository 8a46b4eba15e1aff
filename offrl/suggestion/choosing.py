"""From a pool of replies to the few that are shown: each one's chance of a click, and a list that covers most."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from offrl.corpus.dialogue import CLICK_LOGIT, Candidate
from offrl.suggestion.wording import likeness

FIRST = "first"
BLANKS = "blanks"
_FLOOR = -40.0
_UNRELATED = 0.1
_EQUIVALENT = 0.6
"""Between these likenesses, two replies go from never to always winning the same clicks."""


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
    """A logistic regression of clicks on the signs."""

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


OWN_CHANCES = Calibration({CLICK_LOGIT: 1.0}, 0.0)
"""For a model that predicts clicks itself."""


def worth(text: str, chance: float, aim: str | None) -> float:
    """What showing a reply is expected to earn: a click, or as many keys as it has characters."""
    return chance * len(text) if aim == "keystrokes" else chance


def shared_by_wording(one: str, other: str) -> float:
    """The share of clicks that two replies are taken to have in common."""
    return (likeness(one, other) - _UNRELATED) / (_EQUIVALENT - _UNRELATED)


def covering(
    texts: Sequence[str],
    chances: Sequence[float],
    count: int,
    first: int | None = None,
    shared: Callable[[str, str], float] = shared_by_wording,
) -> list[int]:
    """Each next reply is the one likeliest to be clicked when those before it are not."""
    gains = dict(enumerate(chances))
    chosen = list[int]()
    while gains and len(chosen) < count:
        chosen.append(first if first is not None and not chosen else max(gains, key=gains.__getitem__))
        del gains[chosen[-1]]
        for index in gains:
            gains[index] *= 1 - min(0.99, max(0.0, shared(texts[chosen[-1]], texts[index])))
    return chosen


def shown_of(
    pool: Sequence[Candidate], chances: Sequence[float], count: int, aim: str | None = None, is_ranked: bool = False
) -> list[int]:
    """Unless a ranker gave the chances, a click model's pool is in order already, and another's greedy reply leads."""
    if pool and CLICK_LOGIT in pool[0].measures and not is_ranked:
        return list(range(min(count, len(pool))))
    texts = [reply.text for reply in pool]
    greedy_leads = pool and pool[0].measures[FIRST] and not is_ranked and aim != "keystrokes"
    worths = [worth(text, chance, aim) for text, chance in zip(texts, chances, strict=True)]
    return covering(texts, worths, count, 0 if greedy_leads else None)
