"""Finds the numbers, addresses, codes, dates and names in a text. Spelt-out numbers, dates and names are English."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache, reduce

import regex

from offrl.data.text.words import UNSPACED, folded

_SMALL = "two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SPELT_NUMBERS = dict(zip([*_SMALL.split(), "eighteen", "nineteen"], range(2, 20), strict=True))
_SPELT_NUMBERS |= dict(zip(_TENS.split(), range(20, 100, 10), strict=True))
_SPELT = "|".join(_SPELT_NUMBERS)
_COUNTED = "day|week|month|year|hour|night|item|person|people|ticket|star|business|dollar|pound|left|hundred|thousand"
_STREETS = "street|st|avenue|ave|road|rd|boulevard|blvd|lane|ln|drive|dr|court|ct|way|place|pl"
_GREETED = "thanks|thank you|hi|hello|hey|dear|ok|okay|sorry|welcome|great|alright|mr|mrs|ms"
_LETTERS = r"[^\W\d_]+"
_NO_NAME = frozenset(
    f"{_GREETED}|i|id|sir|madam|there|again|you|yes|no|sure|so|well|perfect|unfortunately|please|good|now|and|also|oh"
    "|then|first|next|certainly|absolutely|awesome|actually|however|lastly|finally|yeah|too|bye|goodbye".split("|")
)
_UNSPACED = regex.compile(f"[{UNSPACED}]")
_SIGNS = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "%": "percent"}
_UNIT_AFTER = re.compile(
    r" ?([$€£¥%])|[ -](?:business |working )?(dollar|euro|pound|yen|percent|cent|minute|hour|day|week|month|year)s?\b",
    re.IGNORECASE,
)


class Kind(Enum):
    """What a fact is."""

    NUMBER = auto()
    """Any word with a digit, a spelt-out number, or an e-mail address."""
    CODE = auto()
    DATE = auto()
    NAME = auto()
    COMPOUND = auto()
    """A link, a street address, or numbers joined by dashes or slashes. It may hold other facts."""


_PATTERNS = {
    Kind.NUMBER: (
        r"(?i)(?<![\w.+-])[\w.+-]{1,64}@[\w.-]*\w"
        r"|\b\d+(?:[.,:]\d+)*(?=[ap]\.?m\b)"
        r"|\b(?=\w{0,64}\d)\w+(?:[.,:]\d+)*"
        rf"|\b(?:{_SPELT}|one(?=\s+(?:{_COUNTED})))(?:[ -](?:{_SPELT}|one|hundred|thousand))*\b"
    ),
    Kind.CODE: r"\b[A-Z]{6,}\b",
    Kind.DATE: (
        r"(?i)\b(?:(?:mon|tues|wednes|thurs|fri|satur|sun|yester|to)day|tomorrow|tonight|january|february|march|april"
        r"|may(?= \d)|(?<=in )may|june|july|august|september|october|november|december)(?=s?\b)"
        r"|(?:(?<=\d )|(?<=\d))[ap](?=\.?m\b)"
    ),
    Kind.NAME: (
        rf"(?<=[\w,] )(?=[A-ZÀ-Þ])({_LETTERS})"
        rf"|(?i:\b(?:{_GREETED})[,.]? ({_LETTERS})(?= ?(?:[.,!?]|\s*$)))|^\s*({_LETTERS}),"
    ),
    Kind.COMPOUND: (
        r"(?i)(?:https?://|www\.)\S*[^\s.,!?;:)]"
        r"|(?<![@.-])\b[\w-]{1,63}\.(?:com|org|net|io|co|gov|edu|info)\b(?:\S*[^\s.,!?;:)])?"
        rf"|\b\d{{1,6}} (?:[\w.]{{1,30}} ){{1,3}}(?:{_STREETS})\b"
        r"|\b(?=\w{0,64}\d)\w+(?:[-/](?=\w{0,64}\d)\w+)+"
    ),
}
_COMPILED = {kind: re.compile(pattern) for kind, pattern in _PATTERNS.items()}


@dataclass(frozen=True)
class Fact:
    """One fact, and where it stands in its text."""

    kind: Kind
    start: int
    end: int
    value: str
    """Equal for $1,200.00 and 1200, for 09:15 and 9:15, and for "seven" and 7."""
    unit: str = ""


def _extended(value: int, word: str) -> int:
    if word == "hundred":
        return value + 99 * (value % 1000)
    return value * 1000 if word == "thousand" else value + _SPELT_NUMBERS.get(word, 1)


def _number(text: str, start: int, end: int) -> Fact:
    value = re.sub(r"(?<=\d),(?=\d{3})|\.00$|^0(?=\d:)", "", folded(text[start:end]))
    if re.fullmatch("[a-z -]+", value):
        value = str(reduce(_extended, re.split("[ -]", value), 0))
    if text[start - 1 : start] in (*"$€£¥#",):
        return Fact(Kind.NUMBER, start - 1, end, value, _SIGNS.get(text[start - 1], ""))
    after = _UNIT_AFTER.match(text, end)
    if after and after[1]:
        return Fact(Kind.NUMBER, start, after.end(), value, _SIGNS[after[1]])
    return Fact(Kind.NUMBER, start, end, value, folded(after[2]) if after else "")


def _facts(text: str) -> Iterator[Fact]:
    if not text.isascii():  # or a number would take in its whole clause, in a script without spaces
        text = _UNSPACED.sub("\n", text)
    for kind, pattern in _COMPILED.items():
        for match in pattern.finditer(text):
            start, end = match.span(match.lastindex or 0)
            value = folded(text[start:end])
            if kind is Kind.NUMBER:
                yield _number(text, start, end)
            elif not (kind is Kind.NAME and value in _NO_NAME) and not (kind is Kind.CODE and text.isupper()):
                yield Fact(kind, start, end, value)


@lru_cache(4096)
def facts_in(text: str) -> tuple[Fact, ...]:
    """Every fact of `text`. It is cached, since a bank's replies are each checked against every gold reply."""
    return tuple(_facts(text))
