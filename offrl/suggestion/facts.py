"""The guard against invented facts: numbers, addresses, links, codes and names that nothing vouches for."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

from offrl.corpus.dialogue import BLANK, Dialogue
from offrl.corpus.words import DIALOGUES_FOR_A_LANGUAGE, ENGLISH, main_language
from offrl.rewards.contradiction import SPELT_NUMBERS
from offrl.suggestion.recurring import prune

_STREETS = "street|st|avenue|ave|road|rd|boulevard|blvd|lane|ln|drive|dr|court|ct|way|place|pl"
_FACT = re.compile(
    r"(?:https?://|www\.)\S*[^\s.,!?;:)]"
    r"|(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)*"
    r"|\b[\w-]{1,63}\.(?:com|org|net|io|co|gov|edu|info)\b(?:\S*[^\s.,!?;:)])?"
    rf"|\b\d{{1,6}} (?:[\w.]{{1,30}} ){{1,3}}(?i:{_STREETS})\b"
    r"|[$€£¥#]?\b(?=\w{0,64}\d)\w+(?:[-.,:/](?=\w{0,64}\d)\w+)*%?"
    rf"|\b(?i:{'|'.join(SPELT_NUMBERS)}|hundred|thousand)\b"
)
_PLACEHOLDER = re.compile(r"\[\w{1,40}\]|_{4,}")
"""A model that was trained on masked logs writes [email] itself."""
_WORD = r"[^\W\d_]+(?:['’-][^\W\d_]+)*"
_ADDRESSING = "thanks|thank you|hi|hello|hey|dear|ok|okay|sorry|welcome|great|perfect|alright|day|much|that|problem"
_TITLES = "mr|mrs|ms|miss|dr"
_SUSPECTS = [
    re.compile(pattern)
    for pattern in (
        rf"(?<=[\w,] )(?=[A-ZÀ-Þ])({_WORD})",  # a capital inside a sentence
        r"\b([A-Z]{6,})\b",  # a code of letters alone
        rf"(?i)\b(?:{_ADDRESSING}),? ({_WORD}(?: {_WORD})?)(?= ?(?:[.,!?]|$))",
        rf", ?({_WORD})(?=[.!?]|$)",
        rf"(?:^|[.!?] )({_WORD}),",
        rf"(?i)\b(?:{_TITLES})\.? ({_WORD})",
        r"(?i)\b(?:name|password|code|pin|id|username)(?: is\b| will be\b| to\b|:) ?:? *[\"']?([^\s\"']*[^\s\"'.,!?])",
    )
]
_ADDRESSED = re.compile(rf"\b(?i:(?:{_ADDRESSING}),?|(?:{_TITLES})\.?) (?=[A-ZÀ-Þ])({_WORD})(?= ?(?:[.,!?]|$))")
"""A help desk shows agents the customer's name, so they use it though the chat never gave it."""
_CODES = _SUSPECTS[1:2]
CAPITALISING_NOUNS = ("de", "lb")
"""In these languages a capital is no sign of a name."""
_ALWAYS = frozenset(["i", "i'm", "i'll", "i've", "i'd", "id", "ok", "faq", "pin", "mr", "mrs", "ms", "sir", "madam"])
_ANYONE = ("customer", "team")
_LEAST_FOR_A_POLICY = 5
Span = tuple[int, int]


def _plain(text: str) -> str:
    return text.casefold().replace("’", "'")


def _value(fact: str) -> str:
    """Equal for $1,200.00 and 1200, and for "seven" and 7."""
    text = re.sub(r"(?<=\d),(?=\d{3})|\.00$|^[$€£¥#]|%$", "", _plain(fact))
    return str(SPELT_NUMBERS.get(text, text))


def _known(texts: Iterable[str]) -> set[str]:
    """The facts and words of a chat."""
    text = "\n".join(texts)
    words = re.findall(_WORD, _plain(text))
    facts = _FACT.findall(text)
    within = (number for fact in facts if " " in fact for number in _FACT.findall(fact.split()[0]))
    return {*map(_value, [*facts, *within]), *words, *(word.removesuffix("'s") for word in words)}


def phrases(listed: Sequence[str]) -> re.Pattern[str]:
    """Matches at each place where one begins, as whole words, in any case and spacing. Group 1 is the longest."""
    spelt = (
        r"\s+".join(map(re.escape, each.split())) for each in sorted(listed, key=len, reverse=True) if each.strip()
    )
    return re.compile(rf"(?<!\w)(?<!\d[.,])(?=({'|'.join(spelt) or '(?!)'})(?![.,]?\d|\w))", re.IGNORECASE)


@dataclass(frozen=True)
class Guard:
    """Finds the facts in a reply that its chat does not support."""

    allowed: Sequence[str] = ()
    """Phrases within which a fact needs no support."""
    ordinary: frozenset[str] | None = None
    """Words that agents use unprompted, and so are not a customer's name. Without them, lower case is ordinary."""
    language: str = ENGLISH

    @cached_property
    def _allowed(self) -> re.Pattern[str]:
        return phrases(self.allowed)

    def _is_ordinary(self, word: str, first: bool) -> bool:
        if self.ordinary is None:
            return word.islower() or first or _plain(word) in _ALWAYS
        return _plain(word) in self.ordinary or _plain(word) in _ALWAYS

    def _unsupported(self, text: str, known: set[str]) -> Iterator[Span]:
        facts = list(_FACT.finditer(text))
        yield from (match.span() for match in _PLACEHOLDER.finditer(text))
        yield from (fact.span() for fact in facts if _value(fact[0]) not in known)
        suspects = _CODES if self.language in CAPITALISING_NOUNS else _SUSPECTS
        for match in (match for pattern in suspects for match in pattern.finditer(text)):
            for word in re.compile(_WORD).finditer(text, *match.span(1)):
                first = not text[: word.start()].strip() or text[: word.start()].rstrip()[-1] in ".!?"
                inside = any(fact.start() <= word.start() < fact.end() for fact in facts)
                if not (inside or _plain(word[0]).removesuffix("'s") in known or self._is_ordinary(word[0], first)):
                    yield word.span()

    def checker(self, chat: Iterable[str]) -> "Check":
        return Check(self, _known(chat))


@dataclass(frozen=True)
class Check:
    """A guard, applied to one chat."""

    guard: Guard
    known: set[str]

    def blanked(self, text: str, typed: int = 0) -> tuple[str, int]:
        """The reply with a blank for each invented fact, and their number. Its first `typed` characters are kept."""
        allowed = [match.span(1) for match in self.guard._allowed.finditer(text)]
        spans: list[Span] = []
        for start, end in sorted(self.guard._unsupported(text, self.known)):
            if end <= typed or any(low <= start and end <= high for low, high in allowed):
                continue
            if spans and not text[spans[-1][1] : start].strip():
                spans[-1] = spans[-1][0], max(end, spans[-1][1])
            else:
                spans.append((max(start, typed), end))
        kept = zip([0, *(end for _, end in spans)], [*(start for start, _ in spans), None], strict=True)
        return BLANK.join(text[start:end] for start, end in kept), len(spans)


def _in_its_phrase(text: str, fact: re.Match[str]) -> str:
    """With a word on each side, since "within 30 days" is policy and a bare 30 is not. A link stands alone."""
    if not re.fullmatch(r"[$€£¥#]?[\d.,:-]+%?|[A-Za-z]+", fact[0]) and re.search(r"[@/]|\.[a-z]", fact[0]):
        return _plain(fact[0])
    before = re.search(r"[\w'’]{1,30}:? $", text[max(0, fact.start() - 32) : fact.start()])
    after = re.match(r" [\w'’]+", text[fact.end() :])
    return _plain(f"{before[0] if before else ''}{fact[0]}{after[0] if after else ''}") if after else ""


def drafted_guard(dialogues: Iterable[Dialogue]) -> Guard:
    """From what agents write in many dialogues without the chat having given it to them."""
    policies = Counter[str]()
    unprompted = Counter[str]()
    used = Counter[str]()
    addressed = Counter[str]()
    total = 0
    rest = iter(dialogues)
    first = list(islice(rest, DIALOGUES_FOR_A_LANGUAGE))
    for dialogue in chain(first, rest):
        known = set[str]()
        said = set[str]()
        new = set[str]()
        names = set[str]()
        turns = set(dialogue.agent_turns)
        for index, message in enumerate(dialogue.messages):
            text = " ".join(message.content.split())
            if index in turns:
                facts = (fact for fact in _FACT.finditer(text) if _value(fact[0]) not in known)
                policies.update({phrase for fact in facts if (phrase := _in_its_phrase(text, fact))})
                words = set(re.findall(_WORD, _plain(text)))
                said = said | words
                new = new | (words - known)
                names.update(map(_plain, _ADDRESSED.findall(text)))
            known |= _known([text])
        used.update(said)
        unprompted.update(new)
        addressed.update(names.difference(_ANYONE))
        total += 1
        for counts in (policies, unprompted, used, addressed):
            prune(counts)
    least = max(_LEAST_FOR_A_POLICY, total // 1000)
    usual = (w for w, count in unprompted.items() if count >= 3 and (count >= 0.15 * used[w] or count > total / 20))
    ordinary = (word for word in usual if addressed[word] <= used[word] / 2)
    listed = sorted((phrase for phrase, count in policies.items() if count >= least), key=lambda p: (-policies[p], p))
    return Guard(listed, frozenset(ordinary), main_language(first))
