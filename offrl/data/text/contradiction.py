"""Whether a reply contradicts the gold reply in a number, date, name or polarity. It reads English only."""

import re
from functools import lru_cache

from offrl.data.text.facts import Kind, facts_in
from offrl.data.text.words import folded

_COURTESY = re.compile(
    r"\b(?:no (?:problem|worries|trouble)|not (?:a problem|to worry)|(?:don't|do not) (?:worry|mind|hesitate)"
    r"|or not|if not)"
)
_NEGATION = re.compile(
    r"\b(?:no|not|never|none|nothing|nope|cannot|unable|unavailable|ineligible|invalid)\b|n't\b"
    r"|\b(?:ca|wo|do|does|did|is|are|was|were|has|have|could|would|should)nt\b"
)


@lru_cache(8192)
def _stated(text: str, *kinds: Kind) -> set[str]:
    return {fact.value for fact in facts_in(text) if fact.kind in kinds}


@lru_cache(4096)
def _denies(text: str) -> bool:
    return bool(_NEGATION.search(_COURTESY.sub("", folded(text))))


def _adds_name(text: str, other: str) -> bool:
    names = _stated(text, Kind.NAME) - _stated(text, Kind.DATE)
    return bool(names and names.difference(re.findall(r"[^\W\d_]+", folded(other))))


def _adds(text: str, other: str, *kinds: Kind) -> bool:
    return not _stated(text, *kinds) <= _stated(other, *kinds)


def contradiction(candidate: str, gold: str) -> str | None:
    """The kind of contradiction, if any. A fact that only one side states contradicts nothing."""
    for name, kinds in (("number", (Kind.NUMBER, Kind.CODE)), ("date", (Kind.DATE,))):
        if _adds(candidate, gold, *kinds) and _adds(gold, candidate, *kinds):
            return name
    if _adds_name(candidate, gold) and _adds_name(gold, candidate):
        return "name"
    return "polarity" if _denies(candidate) != _denies(gold) else None


def stands_for(reply: str, gold: str) -> bool:
    """Whether `reply` agrees with the gold reply, and states no number, date or name of its own."""
    adds_fact = _adds(reply, gold, Kind.NUMBER, Kind.CODE, Kind.DATE) or _adds_name(reply, gold)
    return not adds_fact and _denies(reply) == _denies(gold)
