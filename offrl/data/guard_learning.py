"""Learns from a log what may be shown to anyone: its common words, and the facts that agents state as policy."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

import regex

from offrl.data.bank import LEAST_CUSTOMERS, CustomerCounts
from offrl.data.dialogue import Dialogue
from offrl.data.text.contacts import contact_spans
from offrl.data.text.facts import Fact, Kind, facts_in
from offrl.data.text.guard import Guard, Support
from offrl.data.text.words import DIALOGUES_FOR_A_LANGUAGE, UNSPACED, folded, main_language, words_in

MOST_DIALOGUES = 20_000
_LEAST_FOR_A_POLICY = 5
_ADDRESSED = re.compile(
    r"\b(?i:(?:thanks|thank you|hi|hello|hey|dear|ok|okay|sorry|welcome|great|perfect|alright|day|much|that|problem),?"
    r"|(?:mr|mrs|ms|miss|dr)\.?) (?=[A-ZÀ-Þ])([^\W\d_]+)(?= ?(?:[.,!?]|$))"
)
"""A help desk shows agents the customer's name, so they use it though the chat never gave it."""
_ANYONE = ("customer", "team")


def _in_its_phrase(text: str, fact: Fact) -> str:
    """Adds a word on each side, since "within 30 days" is policy and a bare 30 is not. An address stands alone."""
    if re.search(r"@|/\D|\.[a-z]| ", fact.value):
        return fact.value
    before = regex.search(rf"[{UNSPACED}]{{1,2}}$|[\w'’]{{1,30}}:? $", text[max(0, fact.start - 32) : fact.start])
    after = regex.match(rf"[{UNSPACED}]{{1,2}}|[s,]? [\w'’]+", text[fact.end :])
    if not (after or fact.kind is Kind.DATE):
        return ""
    return folded(f"{before[0] if before else ''}{text[fact.start : fact.end]}{after[0] if after else ''}")


def _unprompted_phrases(text: str, support: Support) -> Iterator[str]:
    facts = [fact for fact in facts_in(text) if fact.kind not in (Kind.NAME, Kind.CODE)]
    compounds = [fact for fact in facts if fact.kind is Kind.COMPOUND]
    for start, end in contact_spans(text):
        if not all(support.holds(fact) for fact in facts if start <= fact.start < end):
            yield folded(text[start:end])
    for fact in facts:
        is_a_part = any(whole is not fact and whole.start <= fact.start < whole.end for whole in compounds)
        if not (is_a_part or support.holds(fact)) and (phrase := _in_its_phrase(text, fact)):
            yield phrase


class _Tally:
    """Counts, by customer, who wrote each word and why."""

    def __init__(self) -> None:
        self.dialogues = 0
        self.words = CustomerCounts()
        self.policies = CustomerCounts()
        self.unprompted = CustomerCounts()
        self._used = CustomerCounts()
        self._addressed = CustomerCounts()

    def add(self, dialogue: Dialogue) -> None:
        self.dialogues += 1
        support = Support()
        support.add("\n".join(dialogue.grounding.texts))
        turns = set(dialogue.agent_turns)
        used, unprompted, policies, addressed = (set[str]() for _ in range(4))
        for index, message in enumerate(dialogue.messages):
            text = " ".join(message.content.split())
            if index in turns:
                words = words_in(text)
                used |= words
                unprompted |= words - support.words
                policies.update(_unprompted_phrases(text, support))
                addressed.update(map(folded, _ADDRESSED.findall(text)))
            support.add(text)
        self.words.add(dialogue, support.words)
        self.policies.add(dialogue, policies)
        self.unprompted.add(dialogue, unprompted)
        self._used.add(dialogue, used)
        self._addressed.add(dialogue, addressed)

    def is_ordinary(self, word: str) -> bool:
        """Whether agents bring the word up themselves, rather than echo it or address someone by it."""
        count = self.unprompted[word]
        is_their_own = count >= 0.15 * self._used[word] or count > self.dialogues / 20
        return is_their_own and (word in _ANYONE or self._addressed[word] <= self._used[word] / 2)


def learn_guard(dialogues: Iterable[Dialogue]) -> Guard:
    rest = iter(dialogues)
    first = list(islice(rest, DIALOGUES_FOR_A_LANGUAGE))
    tally = _Tally()
    for dialogue in chain(first, rest):
        tally.add(dialogue)
    policies = tally.policies.at_least(max(_LEAST_FOR_A_POLICY, tally.dialogues // 1000))
    return Guard(
        sorted(policies, key=lambda phrase: (-tally.policies[phrase], phrase)),
        frozenset(filter(tally.is_ordinary, tally.unprompted.at_least(LEAST_CUSTOMERS))),
        main_language(first),
        frozenset(tally.words.at_least(LEAST_CUSTOMERS)),
    )
