"""Lists drawn at random, by Plackett and Luce's rule, so that a log can speak for lists other than the best."""

from collections.abc import Sequence

import numpy as np

POOL = 8
"""A list is drawn from this many of the model's best suggestions."""
TEMPERATURE = 0.5


def rank_weights(count: int, temperature: float) -> list[float]:
    """The weight of each rank: at the default temperature, 1, 1/4, 1/9 and so on."""
    return [(rank + 1) ** (-1 / temperature) for rank in range(count)]


def draw_list(weights: Sequence[float], count: int, random: np.random.Generator) -> list[int]:
    noisy = np.log(weights) + random.gumbel(size=len(weights))
    return list(np.argsort(-noisy)[:count].tolist())


def prefix_probabilities(weights: Sequence[float], listed: Sequence[int]) -> list[float]:
    """The chance, at each place, that a drawn list is this one up to there."""
    left = dict(enumerate(weights))
    probabilities = []
    probability = 1.0
    for index in listed:
        probability *= weights[index] / sum(left.values())
        del left[index]
        probabilities.append(probability)
    return probabilities
