"""Whether a reply contradicts the gold reply in a number, date, name or polarity. It reads English only."""

import re
from collections.abc import Callable
from functools import lru_cache, reduce

_REMEMBERED = 4096
"""Texts. A bank's replies are each checked against every gold reply."""
_SMALL = "two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
SPELT_NUMBERS = dict(zip([*_SMALL.split(), "eighteen", "nineteen"], range(2, 20), strict=True))
SPELT_NUMBERS |= dict(zip(_TENS.split(), range(20, 100, 10), strict=True))

_UNITS = "day|week|month|year|hour|night|item|person|people|ticket|star|business|dollar|pound|left|hundred|thousand"
_SPELT = "|".join(SPELT_NUMBERS)
_NUMBER = re.compile(
    r"(?<![\w.+-])[\w.+-]{1,64}@[\w.-]*\w"
    r"|\b(?=\w{0,64}\d)\w+(?:[.,:]\d+)*"
    rf"|\b(?:{_SPELT}|one(?= (?:{_UNITS})))(?:[ -](?:{_SPELT}|one|hundred|thousand))*\b"
)
_LETTER_CODE = re.compile(r"\b[A-Z]{6,}\b")
_DATE = re.compile(
    r"\b(?:(?:mon|tues|wednes|thurs|fri|satur|sun|yester|to)day|tomorrow|tonight|january|february|march|april"
    r"|may(?= \d)|(?<=in )may|june|july|august|september|october|november|december)(?=s?\b)"
    r"|(?<=\d )[ap](?=\.?m\b)"
)
_WORD = r"[^\W\d_]+"
_GREETED = "thanks|thank you|hi|hello|hey|dear|ok|okay|sorry|welcome|great|alright|mr|mrs|ms"
_NAME = re.compile(
    rf"(?<=[\w,] )(?=[A-ZÀ-Þ])({_WORD})|(?i:\b(?:{_GREETED})[,.]? ({_WORD})(?= ?(?:[.,!?]|$)))|^({_WORD}),"
)
_NO_NAME = frozenset(
    f"{_GREETED}|i|id|sir|madam|there|again|you|yes|no|sure|so|well|perfect|unfortunately|please|good|now|and|also|oh"
    "|then|first|next|certainly|absolutely|awesome|actually|however|lastly|finally|yeah|too|bye|goodbye".split("|")
)
_COURTESY = re.compile(
    r"\b(?:no (?:problem|worries|trouble)|not (?:a problem|to worry)|(?:don't|do not) (?:worry|mind|hesitate)"
    r"|or not|if not)"
)
_NEGATION = re.compile(
    r"\b(?:no|not|never|none|nothing|nope|cannot|unable|unavailable|ineligible|invalid)\b|n't\b"
    r"|\b(?:ca|wo|do|does|did|is|are|was|were|has|have|could|would|should)nt\b"
)


def _plain(text: str) -> str:
    return re.sub(r"(?<=\d)(?=[ap]\.?m\b)", " ", " ".join(text.casefold().replace("’", "'").split()))


def _extended(value: int, word: str) -> int:
    if word == "hundred":
        return value + 99 * (value % 1000)
    return value * 1000 if word == "thousand" else value + SPELT_NUMBERS.get(word, 1)


@lru_cache(_REMEMBERED)
def _numbers(text: str) -> set[str]:
    """Equal for $1,200.00 and 1200, 09:15 and 9:15, and "seven" and 7. Codes and addresses count as numbers."""
    found = (re.sub(r"(?<=\d),(?=\d{3})|\.00$|^0(?=\d:)", "", each) for each in _NUMBER.findall(_plain(text)))
    codes = set() if text.isupper() else set(_LETTER_CODE.findall(text))
    return codes | {
        str(reduce(_extended, re.split("[ -]", each), 0)) if re.fullmatch("[a-z -]+", each) else each for each in found
    }


@lru_cache(_REMEMBERED)
def _dates(text: str) -> set[str]:
    return set(_DATE.findall(_plain(text)))


def _names(text: str, other: str) -> set[str]:
    """Those that `other` lacks."""
    names = {"".join(groups).casefold() for groups in _NAME.findall(text.strip())}
    return names - _NO_NAME - _dates(text) - set(re.findall(_WORD, other.casefold()))


@lru_cache(_REMEMBERED)
def _denies(text: str) -> bool:
    return bool(_NEGATION.search(_COURTESY.sub("", _plain(text))))


def _clash(facts: Callable[[str], set[str]], one: str, other: str) -> bool:
    """A fact that only one side states is an omission or an addition, and contradicts nothing."""
    return bool(facts(one) - facts(other) and facts(other) - facts(one))


def contradiction(candidate: str, gold: str) -> str | None:
    """Its kind, if there is one."""
    if _clash(_numbers, candidate, gold):
        return "number"
    if _clash(_dates, candidate, gold):
        return "date"
    if _names(candidate, gold) and _names(gold, candidate):
        return "name"
    return "polarity" if _denies(candidate) != _denies(gold) else None


def stands_for(reply: str, gold: str) -> bool:
    """It agrees with the gold reply, and states no number, date or name of its own."""
    added = _numbers(reply) - _numbers(gold) or _dates(reply) - _dates(gold) or _names(reply, gold)
    return not added and _denies(reply) == _denies(gold)
