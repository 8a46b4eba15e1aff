"""Completion, measured by replaying held-out replies key by key, beside an n-gram model."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

import regex

from offrl.data.dialogue import Candidate, Dialogue, Example
from offrl.data.text.words import UNSPACED
from offrl.evaluation.metrics.usefulness import TYPING_MEASURES
from offrl.models.decoding.branches import DecodeTask
from offrl.suggest.completing import MOST_TOKENS, Offer, best_offer
from offrl.suggest.pipeline import SuggestionPipeline
from offrl.suggest.request import MAX_TYPED, SURE, Chat

_PIECE = regex.compile(rf"\s*(?:[{UNSPACED}]|\w+(?:['’]\w*)?|\S)|\s+")
"""A word or a punctuation mark, with the space before it."""
_ORDER = 5
_SPARE_TOKENS = 8
"""A half-typed word may take more tokens than the whole."""
_MOST_REPLIES = 200_000
_END = ""


@dataclass
class Typist:
    """Takes an offer only if it is exactly what the agent went on to write. That costs a key, as a character does."""

    sent: str
    typed: str = ""
    keys: int = 0
    offers: int = 0
    taken: int = 0
    on_screen: str | None = None
    """The draft with its offer. One that stays as the agent types along it is read, and counted, once."""

    @classmethod
    def of(cls, reply: str) -> "Typist":
        return cls(" ".join(reply.split()))

    @property
    def is_done(self) -> bool:
        return self.typed == self.sent

    def press(self, offer: Offer | None) -> None:
        self.keys += 1
        shown = self.typed + offer.text if offer else None
        self.offers += shown not in (None, self.on_screen)
        self.on_screen = shown
        if offer and self.sent.startswith(self.typed + offer.text):
            self.typed += offer.text
            self.taken += 1
        else:
            self.typed = self.sent[: len(self.typed) + 1]

    def result(self, turn: int) -> Candidate:
        counts = len(self.sent), len(self.sent) - self.keys, self.offers, self.taken
        return Candidate(turn, 0, "", measures=dict(zip(TYPING_MEASURES, map(float, counts), strict=True)))


def replay_typing(pipeline: SuggestionPipeline, examples: list[Example], sure: float = SURE) -> list[Example]:
    """Types each gold reply key by key, with the offers that `/complete` would make."""

    def replay(index: int, example: Example) -> DecodeTask[Example]:
        dialogue = example.dialogue
        results = {}
        for turn in dialogue.agent_turns:
            typist = Typist.of(dialogue.messages[turn].content)
            tokens = pipeline.renderer.encode(typist.sent[:MAX_TYPED])[: pipeline.renderer.positions // 2]
            longest = len(pipeline.renderer.decode(tokens))
            with pipeline.completing(Chat.before(dialogue, turn, index), len(tokens) + _SPARE_TOKENS) as completer:
                yield from completer.read([tokens[:length] for length in range(len(tokens))])
                while not typist.is_done:
                    is_helped = len(typist.typed) <= longest
                    typist.press((yield from completer.offer(typist.typed, sure)) if is_helped else None)
            results[turn] = [typist.result(turn)]
        return dialogue.answered(results.__getitem__)

    return list(pipeline.finish(replay(*each) for each in enumerate(examples)))


class NgramCompleter:
    """Completes from the agents' word n-grams (Witten and Bell 1991), with the same rule for offers."""

    def __init__(self, train: Iterable[Example]) -> None:
        replies = (each.dialogue.messages[turn].content for each in train for turn in each.dialogue.agent_turns)
        counts: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        for reply in islice(replies, _MOST_REPLIES):
            pieces = [_END, *_PIECE.findall(" ".join(reply.split())), _END]
            for place in range(1, len(pieces)):
                for length in range(min(_ORDER, place + 1)):
                    counts[tuple(pieces[place - length : place])][pieces[place]] += 1
        self._counts = dict(counts)
        self._matching = lru_cache(1 << 16)(self._matches)
        self._sorted = lru_cache(1 << 14)(lambda context: sorted(self._counts[context]))

    def _matches(self, context: tuple[str, ...], begun: str) -> tuple[list[str], int, int]:
        """The commonest words after `context` that start with `begun`, the count of all such, and the total count."""
        counts = self._counts[context]
        ordered = self._sorted(context)
        found = ordered[bisect_left(ordered, begun) : bisect_left(ordered, begun + chr(0x10FFFF))]
        return sorted(found, key=lambda word: -counts[word])[:4], sum(map(counts.__getitem__, found)), counts.total()

    def _next(self, history: Sequence[str], begun: str) -> tuple[str, float]:
        """The likeliest word that starts with `begun`, and its chance among those that do."""
        contexts = (tuple(history[len(history) - n :]) for n in reversed(range(min(_ORDER, len(history) + 1))))
        weights = []
        words: list[str] = []
        left = 1.0
        total = 0.0
        for context in (context for context in contexts if context in self._counts):
            counts = self._counts[context]
            commonest, matching, seen = self._matching(context, begun)
            weight = left / (seen + len(counts))
            left = weight * len(counts)
            weights.append((weight, counts))
            total += weight * matching
            words += commonest
        chances = {word: sum(weight * counts[word] for weight, counts in weights) / total for word in words}
        return max(chances.items(), key=lambda each: each[1], default=(_END, 0.0))

    def _offers(self, typed: str) -> Iterator[Offer]:
        history = [_END, *_PIECE.findall(typed)]
        begun = history.pop() if typed else ""
        text = ""
        chance = 1.0
        for _ in range(MOST_TOKENS):
            word, share = self._next(history, begun)
            chance *= share
            if word == _END or chance < SURE:
                return
            text += word[len(begun) :]
            yield Offer(text, chance)
            history.append(word)
            begun = ""

    def _replayed(self, turn: int, sent: str) -> list[Candidate]:
        typist = Typist.of(sent)
        while not typist.is_done:
            typist.press(best_offer(self._offers(typist.typed), SURE) if len(typist.typed) <= MAX_TYPED else None)
        return [typist.result(turn)]

    def __call__(self, examples: list[Example]) -> list[Example]:
        def replayed(dialogue: Dialogue) -> Example:
            return dialogue.answered(lambda turn: self._replayed(turn, dialogue.messages[turn].content))

        return [replayed(example.dialogue) for example in examples]
