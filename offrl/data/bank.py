"""The replies and words that recur across a log's customers, and the guard that follows from them."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice

from offrl.core.storage.stage import stable_seed
from offrl.data.dialogue import Dialogue
from offrl.data.text.facts import Fact, Kind, facts_in
from offrl.data.text.guard import Guard, Support
from offrl.data.text.words import DIALOGUES_FOR_A_LANGUAGE, folded, main_language, pieces, vocabulary_in, wording_key

LEAST_CUSTOMERS = 3
"""A word or a reply that fewer customers' chats hold is private."""
LEAST_FOR_A_POLICY = 5
_BEYOND_DOUBT = 50
_TRACKED = 500_000
_SHORT = 70
"""Characters. A longer reply that only one agent wrote seldom suits another chat."""
_ADDRESSED = re.compile(
    r"\b(?i:(?:thanks|thank you|hi|hello|hey|dear|ok|okay|sorry|welcome|great|perfect|alright|day|much|that|problem),?"
    r"|(?:mr|mrs|ms|miss|dr)\.?) (?=[A-ZÀ-Þ])([^\W\d_]+)(?= ?(?:[.,!?]|$))"
)
"""A help desk shows agents the customer's name, so they use it though the chat never gave it."""
_ANYONE = ("customer", "team")


class CustomerCounts(Counter[str]):
    """Counts the customers whose chats hold each item. Memory is bounded: a large log loses its rarest items."""

    def __init__(self) -> None:
        super().__init__()
        self._customers: dict[str, set[str]] = defaultdict(set)
        """Of each item that is not yet common beyond doubt."""

    def add(self, dialogue: Dialogue, items: Iterable[str]) -> None:
        customer = dialogue.customer
        for item in dict.fromkeys(items):
            if customer and self[item] < _BEYOND_DOUBT:
                if customer in self._customers[item]:
                    continue
                self._customers[item].add(customer)
            self[item] += 1
        for item in _prune(self):
            self._customers.pop(item, None)

    def at_least(self, customers: int) -> list[str]:
        return [item for item, count in self.most_common() if count >= customers]


def _prune(counts: Counter[str]) -> list[str]:
    """Drops the rarest items of a counter that has grown too large, and returns them."""
    rarest = [item for item, _ in counts.most_common()[_TRACKED // 4 :]] if len(counts) > _TRACKED else []
    for item in rarest:
        del counts[item]
    return rarest


def _in_its_phrase(text: str, fact: Fact) -> str:
    """Adds a word on each side, since "within 30 days" is policy and a bare 30 is not. A link stands alone."""
    if re.search(r"@|/\D|\.[a-z]", fact.value):
        return fact.value
    before = re.search(r"[\w'’]{1,30}:? $", text[max(0, fact.start - 32) : fact.start])
    after = re.match(r"s? [\w'’]+", text[fact.end :])
    if not (after or fact.kind is Kind.DATE):
        return ""
    return folded(f"{before[0] if before else ''}{text[fact.start : fact.end]}{after[0] if after else ''}")


def _unprompted_phrases(text: str, support: Support) -> Iterator[str]:
    facts = [fact for fact in facts_in(text) if fact.kind not in (Kind.NAME, Kind.CODE)]
    compounds = [fact for fact in facts if fact.kind is Kind.COMPOUND]
    for fact in facts:
        is_a_part = any(whole is not fact and whole.start <= fact.start < whole.end for whole in compounds)
        if not (is_a_part or support.holds(fact)) and (phrase := _in_its_phrase(text, fact)):
            yield phrase


class ReplyBank:
    """Counts a log's replies and words by customer. It gives out nothing that only a few customers saw."""

    def __init__(self, dialogues: Iterable[Dialogue]) -> None:
        self._replies = CustomerCounts()
        self._spellings = Counter[str]()
        self._pieces = CustomerCounts()
        self._words = CustomerCounts()
        self._policies = CustomerCounts()
        self._used = CustomerCounts()
        self._unprompted = CustomerCounts()
        self._addressed = CustomerCounts()
        self._dialogues = 0
        rest = iter(dialogues)
        self._first = list(islice(rest, DIALOGUES_FOR_A_LANGUAGE))
        for dialogue in chain(self._first, rest):
            self._add(dialogue)

    def _add(self, dialogue: Dialogue) -> None:
        self._dialogues += 1
        support = Support()
        turns = set(dialogue.agent_turns)
        texts = []
        unprompted = set[str]()
        policies = list[str]()
        for index, message in enumerate(dialogue.messages):
            text = " ".join(message.content.split())
            if index in turns:
                texts.append(text)
                unprompted |= {word for word, _, _ in vocabulary_in(text)} - support.words
                policies += _unprompted_phrases(text, support)
            support.add(text)
        self._policies.add(dialogue, policies)
        self._replies.add(dialogue, map(wording_key, texts))
        self._pieces.add(dialogue, chain.from_iterable(map(pieces, texts)))
        self._words.add(dialogue, support.words)
        self._used.add(dialogue, (word for text in texts for word, _, _ in vocabulary_in(text)))
        self._unprompted.add(dialogue, unprompted)
        self._addressed.add(dialogue, (folded(name) for text in texts for name in _ADDRESSED.findall(text)))
        self._spellings.update(texts)
        _prune(self._spellings)

    def _is_ordinary(self, word: str) -> bool:
        """Whether agents bring the word up themselves, rather than echo it or address someone by it."""
        count = self._unprompted[word]
        is_their_own = count >= 0.15 * self._used[word] or count > self._dialogues / 20
        return is_their_own and (word in _ANYONE or self._addressed[word] <= self._used[word] / 2)

    @cached_property
    def guard(self) -> Guard:
        policies = self._policies.at_least(max(LEAST_FOR_A_POLICY, self._dialogues // 1000))
        return Guard(
            sorted(policies, key=lambda phrase: (-self._policies[phrase], phrase)),
            frozenset(filter(self._is_ordinary, self._unprompted.at_least(LEAST_CUSTOMERS))),
            main_language(self._first),
            frozenset(self._words.at_least(LEAST_CUSTOMERS)),
        )

    @cached_property
    def recurring(self) -> dict[str, int]:
        """Each reply that several customers were sent, in its commonest spelling, with their number. Most first."""
        spelt: dict[str, list[str]] = defaultdict(list)
        for text, _ in self._spellings.most_common():
            spelt[wording_key(text)].append(text)
        return {spelt[key][0]: self._replies[key] for key in self._replies.at_least(LEAST_CUSTOMERS) if key in spelt}

    def for_anyone(self, texts: Iterable[str]) -> Iterator[str]:
        """Keeps the replies that need no support from a chat."""
        guard = self.guard.for_chat([])
        return (text for text in texts if text and not guard.blanked(text)[1])

    def suggestible(self, size: int) -> list[str]:
        """The recurring replies, then a sample of short ones whose every word pair several customers saw."""
        short = heapq.nsmallest(4 * size, (text for text in self._spellings if len(text) <= _SHORT), key=stable_seed)
        distinct: dict[str, str] = {}
        for text in self.for_anyone([*self.recurring, *short]):
            distinct.setdefault(wording_key(text), text)
        chosen = islice(distinct.values(), size)
        return [text for text in chosen if all(self._pieces[piece] >= LEAST_CUSTOMERS for piece in pieces(text))]
