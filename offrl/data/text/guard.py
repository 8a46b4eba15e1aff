"""Decides what of a reply may be shown: no blocked phrase, no invented fact, and no other customer's word."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import regex

from offrl.data.dialogue import BLANK
from offrl.data.text.facts import Fact, Kind, facts_in
from offrl.data.text.words import ENGLISH, SPACED_LETTER, UNSPACED, folded, vocabulary_in, words_in

_PLACEHOLDER = re.compile(r"\[\w{1,40}\]|_{4,}")
"""A model that was trained on masked logs writes [email] itself."""
CAPITALISING_NOUNS = ("de", "lb")
"""In these languages a capital is no sign of a name."""
_NEVER_INVENTED = ("today", "a", "p")
"""As in "How can I help you today?". The hour before a.m. or p.m. is a fact of its own."""
Span = tuple[int, int]


def _pattern_of(phrase: str) -> str:
    pattern = r"\s+".join(re.sub("['’]", "['’]", regex.escape(word)) for word in phrase.split())
    if not regex.match(f"[{UNSPACED}]", phrase.strip()):
        pattern = rf"(?<!{SPACED_LETTER})(?<!\d[.,]){pattern}"
    return pattern if regex.search(f"[{UNSPACED}]$", phrase.strip()) else rf"{pattern}(?![.,]?\d|{SPACED_LETTER})"


def phrases(listed: Iterable[str]) -> "regex.Pattern[str]":
    """Matches wherever a phrase begins, as whole words, in any case, spacing or form. Group 1 is the longest."""
    spellings = {unicodedata.normalize(form, each) for each in listed if each.strip() for form in ("NFKC", "NFD")}
    patterns = map(_pattern_of, sorted(spellings, key=len, reverse=True))
    return regex.compile(f"(?iV1)(?=({'|'.join(patterns) or '(?!)'}))")


@dataclass
class Support:
    """The words and facts that a chat has given."""

    words: set[str] = field(default_factory=set)
    facts: dict[str, set[str]] = field(default_factory=dict)
    """The units in which each value was given."""

    def add(self, text: str) -> None:
        self.words |= words_in(text)
        for fact in facts_in(text):
            self.facts.setdefault(fact.value, set()).add(fact.unit)

    def holds(self, fact: Fact) -> bool:
        """Whether the chat gave this fact. "$40" supports "40" and "40 dollars", but not "40%"."""
        units = self.facts.get(fact.value)
        if units is None:
            return fact.value in self.words or fact.value in _NEVER_INVENTED
        return not fact.unit or not units.isdisjoint((fact.unit, ""))


@dataclass(frozen=True)
class Guard:
    """What may be shown without support from the chat."""

    allowed: Sequence[str] = ()
    """Phrases within which nothing needs support."""
    ordinary: frozenset[str] | None = None
    """Words that agents use unprompted, and so are not a customer's name. Without them, lower case is ordinary."""
    language: str = ENGLISH
    common: frozenset[str] | None = None
    """Words that many customers' chats hold. Any other is private."""
    blocked: Sequence[str] = ()
    facts: str = "blank"
    """What becomes of a reply with an unsupported part: blank, withhold or keep."""

    @cached_property
    def allow_list(self) -> "regex.Pattern[str]":
        return phrases(self.allowed)

    @cached_property
    def _block_list(self) -> "regex.Pattern[str]":
        return phrases(self.blocked)

    def blocks(self, text: str) -> bool:
        return bool(self.blocked and self._block_list.search(unicodedata.normalize("NFKC", text)))

    def is_ordinary(self, fact: Fact, text: str) -> bool:
        """Whether what looks like a name or a code is a word like any other."""
        if fact.kind not in (Kind.NAME, Kind.CODE):
            return False
        if fact.kind is Kind.NAME and self.language in CAPITALISING_NOUNS:
            return True
        if self.ordinary is None:
            return text[fact.start : fact.end].islower() or not fact.start
        return fact.value in self.ordinary

    def for_anyone(self, texts: Iterable[str]) -> list[str]:
        """Keeps the replies that need no support from a chat."""
        guard = self.for_chat([])
        return [text for text in texts if text and not guard.blanked(text)[1]]

    def plus(self, other: "Guard") -> "Guard":
        """Allows what either allows."""
        return replace(
            self,
            allowed=list(dict.fromkeys([*self.allowed, *other.allowed])),
            ordinary=frozenset([*(self.ordinary or ()), *(other.ordinary or ())]),
            common=frozenset([*(self.common or ()), *(other.common or ())]),
        )

    def without(self, forgotten: str, rest: "Guard") -> "Guard":
        """Stops allowing what the `forgotten` text holds, unless the guard of the `rest` of the chats allows it."""
        words = words_in(forgotten)
        text = folded(forgotten)
        return replace(
            self,
            allowed=[phrase for phrase in self.allowed if phrase in rest.allowed or phrase not in text],
            ordinary=frozenset(self.ordinary or ()) - words.difference(rest.ordinary or ()),
            common=frozenset(self.common or ()) - words.difference(rest.common or ()),
        )

    def for_chat(self, texts: Iterable[str]) -> "ChatGuard":
        support = Support()
        for text in texts:
            support.add(text)
        return ChatGuard(self, support)


@dataclass(frozen=True)
class ChatGuard:
    """A guard, applied to one chat."""

    guard: Guard
    support: Support

    def _unsupported(self, text: str) -> Iterator[Span]:
        yield from (match.span() for match in _PLACEHOLDER.finditer(text))
        for fact in facts_in(text):
            if not (self.support.holds(fact) or self.guard.is_ordinary(fact, text)):
                yield fact.start, fact.end
        if self.guard.common is not None:
            numbers = [fact for fact in facts_in(text) if fact.kind is Kind.NUMBER and fact.value.isdigit()]
            for word, start, end in vocabulary_in(text):
                is_known = word in self.guard.common or word in self.support.words
                if not (is_known or any(number.start <= start < number.end for number in numbers)):
                    yield start, end

    def blanked(self, text: str, typed: int = 0) -> tuple[str, int]:
        """The reply with a blank for each unsupported part, and their number. The first `typed` characters stay."""
        unsupported = sorted(span for span in self._unsupported(text) if span[1] > typed)
        allowed = [match.span(1) for match in self.guard.allow_list.finditer(text)] if unsupported else []
        spans: list[Span] = []
        for start, end in unsupported:
            if any(low <= start and end <= high for low, high in allowed):
                continue
            if spans and not text[spans[-1][1] : start].strip(" '’-"):
                spans[-1] = spans[-1][0], max(end, spans[-1][1])
            else:
                spans.append((max(start, typed), end))
        kept = zip([0, *(end for _, end in spans)], [*(start for start, _ in spans), None], strict=True)
        return BLANK.join(text[start:end] for start, end in kept), len(spans)

    def shown(self, text: str, typed: int = 0, is_vetted: bool = False) -> tuple[str, int] | None:
        """The reply as an agent may see it, with its number of blanks, or None. A vetted reply needs no support."""
        if not text.strip() or self.guard.blocks(text):
            return None
        shown, blanks = (text, 0) if is_vetted or self.guard.facts == "keep" else self.blanked(text, typed)
        return None if blanks and self.guard.facts == "withhold" else (shown, blanks)
