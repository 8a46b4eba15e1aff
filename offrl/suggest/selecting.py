"""Selects, from scored replies, the list that is likeliest to earn a click."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from offrl.data.dialogue import CHANCE, CLICK_LOGIT, RANK_SCORE, Candidate
from offrl.data.text.words import likeness
from offrl.suggest.calibration import FIRST

_UNRELATED = 0.1
_EQUIVALENT = 0.6
"""Between these likenesses, two replies go from never to always winning the same clicks."""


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
    """Picks each next reply as the one likeliest to be clicked when those before it are not."""
    gains = dict(enumerate(chances))
    chosen = list[int]()
    while gains and len(chosen) < count:
        chosen.append(first if first is not None and not chosen else max(gains, key=gains.__getitem__))
        del gains[chosen[-1]]
        for index in gains:
            gains[index] *= 1 - min(0.99, max(0.0, shared(texts[chosen[-1]], texts[index])))
    return chosen


def _weights(pool: Sequence[Candidate]) -> list[float]:
    """Each reply's chance of a click. A scorer that is not calibrated gives weights in the same order."""
    if CHANCE in pool[0].measures:
        return [reply.measures[CHANCE] for reply in pool]
    scores = [max(-1e4, reply.measures.get(RANK_SCORE, reply.measures.get("logprob", 0) / 4)) for reply in pool]
    return [math.exp(score - max(scores)) for score in scores]


def select(pool: Sequence[Candidate], count: int, aim: str | None = None) -> list[Candidate]:
    """The replies to show. Without a ranker, a click model's pool is in order, and another's greedy reply leads."""
    if not pool:
        return []
    is_ranked = RANK_SCORE in pool[0].measures
    if CLICK_LOGIT in pool[0].measures and not is_ranked:
        return list(pool[:count])
    texts = [reply.text for reply in pool]
    greedy_leads = pool[0].measures[FIRST] and not is_ranked and aim != "keystrokes"
    worths = [worth(text, weight, aim) for text, weight in zip(texts, _weights(pool), strict=True)]
    return [pool[index] for index in covering(texts, worths, count, 0 if greedy_leads else None)]


def filled_up(replies: list[Candidate], count: int) -> list[Candidate]:
    """Repeats the last reply of a short list, since evaluation wants as many at every turn."""
    return replies + [replace(last, rank=rank) for last in replies[-1:] for rank in range(len(replies), count)]
