"""The replies that recur across a log's customers."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import chain, islice

from offrl.core.storage.stage import stable_seed
from offrl.data.dialogue import Dialogue
from offrl.data.text.guard import Guard
from offrl.data.text.words import pieces, wording_key

LEAST_CUSTOMERS = 3
"""A word or a reply that fewer customers' chats hold is private."""
_BEYOND_DOUBT = 50
_TRACKED = 500_000
_SHORT = 70
"""Characters. A longer reply that only one agent wrote seldom suits another chat."""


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


class ReplyBank:
    """Counts a log's replies by customer. It gives out nothing that only a few customers saw."""

    def __init__(self, dialogues: Iterable[Dialogue]) -> None:
        self._replies = CustomerCounts()
        self._spellings = Counter[str]()
        self._pieces = CustomerCounts()
        for dialogue in dialogues:
            texts = [" ".join(dialogue.messages[turn].content.split()) for turn in dialogue.agent_turns]
            self._replies.add(dialogue, map(wording_key, texts))
            self._pieces.add(dialogue, chain.from_iterable(map(pieces, texts)))
            self._spellings.update(texts)
            _prune(self._spellings)

    @cached_property
    def recurring(self) -> dict[str, int]:
        """Each reply that several customers were sent, in its commonest spelling, with their number. Most first."""
        spelt: dict[str, list[str]] = defaultdict(list)
        for text, _ in self._spellings.most_common():
            spelt[wording_key(text)].append(text)
        return {spelt[key][0]: self._replies[key] for key in self._replies.at_least(LEAST_CUSTOMERS) if key in spelt}

    def suggestible(self, size: int, guard: Guard) -> list[str]:
        """The recurring replies, then a sample of short ones whose every word pair several customers saw."""
        short = heapq.nsmallest(4 * size, (text for text in self._spellings if len(text) <= _SHORT), key=stable_seed)
        distinct: dict[str, str] = {}
        for text in guard.for_anyone([*self.recurring, *short]):
            distinct.setdefault(wording_key(text), text)
        chosen = islice(distinct.values(), size)
        return [text for text in chosen if all(self._pieces[piece] >= LEAST_CUSTOMERS for piece in pieces(text))]
