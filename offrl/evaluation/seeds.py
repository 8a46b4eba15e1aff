"""Intervals over both dialogues and training seeds, and how many more of each a close call needs.

A bootstrap gives the dialogues' part of a half-width, and Student's t each method's seeds' part. The parts add in
squares (Banerjee 1961; Zou and Donner 2008). That errs wide, since both hold the noise of one seed on one dialogue.
"""

import math
from collections.abc import Sequence
from statistics import stdev

from scipy import optimize, special

from offrl.evaluation.statistics import LEVEL, POWER, Interval

_MOST_SEEDS = 100
_MOST_TIMES = 100
"""As many dialogues."""
_NORMAL = float(special.ndtri(1 - LEVEL / 2))
_ASSURED = _NORMAL / (_NORMAL + float(special.ndtri(POWER)))
"""The half-width, as a share of a true gap, at which that gap is found four times in five."""

BySeed = Sequence[Sequence[float]]
"""For each method in a figure, its mean under each of its seeds."""


def _seed_part(by_seed: BySeed, level: float = LEVEL, seeds: int | None = None) -> float:
    """With `seeds`, what it would be with that many."""
    sizes = [(seeds or len(means), stdev(means)) for means in by_seed if len(means) > 1]
    return math.hypot(*(-special.stdtrit(count - 1, level / 2) * sd / math.sqrt(count) for count, sd in sizes))


def _p(gap: float, dialogue_part: float, by_seed: BySeed) -> float:
    """The level at which the interval would just reach zero."""

    def excess(level: float) -> float:
        of_dialogues = -dialogue_part * special.ndtri(level / 2) / _NORMAL
        return math.hypot(of_dialogues, _seed_part(by_seed, level)) - abs(gap)

    least = 1e-9
    if excess(1 - least) >= 0:
        return 1.0
    return float(optimize.brentq(excess, least, 1 - least)) if excess(least) > 0 else least


def over_seeds(interval: Interval, by_seed: BySeed) -> Interval:
    """Widens an interval over dialogues by the spread between seeds. With one seed each, it stays as it is."""
    seed_part = _seed_part(by_seed)
    if not seed_part:
        return interval
    mean = interval["mean"]
    dialogue_part = (interval["high"] - interval["low"]) / 2
    widened = interval | {
        "low": mean - math.hypot(mean - interval["low"], seed_part),
        "high": mean + math.hypot(interval["high"] - mean, seed_part),
        "dialogue_part": dialogue_part,
    }
    if "p" in interval:
        widened["p"] = max(interval["p"], _p(mean, dialogue_part, by_seed))
        widened["detectable"] = math.hypot(interval["detectable"], seed_part / _ASSURED)
    return widened


def to_settle(gap: Interval, by_seed: BySeed, dialogues: int) -> tuple[int, int] | None:
    """The further seeds and dialogues that would find this gap, if it is real. None if that is out of reach."""
    wanted = _ASSURED * abs(gap["mean"])
    dialogue_part = gap.get("dialogue_part", (gap["high"] - gap["low"]) / 2)
    have = max(map(len, by_seed))
    allowed = math.sqrt(max(wanted**2 / 2, wanted**2 - dialogue_part**2))
    seeds = next((n for n in range(have, _MOST_SEEDS + 1) if _seed_part(by_seed, seeds=n) <= allowed), None)
    if not wanted or seeds is None:
        return None
    times = dialogue_part**2 / max(1e-18, wanted**2 - _seed_part(by_seed, seeds=seeds) ** 2)
    return (seeds - have, max(0, math.ceil(dialogues * times) - dialogues)) if times <= _MOST_TIMES else None
