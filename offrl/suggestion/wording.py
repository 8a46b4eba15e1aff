"""How alike two replies are in their words. It is a cheap stand-in for BERTScore."""

from functools import lru_cache
from itertools import pairwise

from offrl.corpus.words import words


@lru_cache(1 << 14)
def plainly(text: str) -> str:
    """Equal for replies that differ only in letter case, spacing or punctuation."""
    return " ".join(words(text)) or text.strip()


def pieces(text: str) -> frozenset[str]:
    found = words(text) or [text.strip()]
    return frozenset([*found, *map(" ".join, pairwise(found))])


_remembered = lru_cache(8192)(pieces)


def likeness(one: str, other: str) -> float:
    """The Dice overlap of their words and word pairs, from 0 to 1."""
    first = _remembered(one)
    second = _remembered(other)
    return 2 * len(first & second) / (len(first) + len(second))
