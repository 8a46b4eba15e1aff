"""Baselines that need no training: the commonest replies, those to the most similar contexts, and word overlap."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import regex
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from offrl.data.dialogue import ASSISTANT, RANK_SCORE, USER, Candidate, Dialogue, Example
from offrl.data.shards import Shard, examples_of
from offrl.data.text.words import spaced
from offrl.models.tokens.pairs import spoken_before

_MAX_TURNS = 200_000
_WEIGHTS = (1.0, 1.0, 0.5, 0.25)
"""The weights of the last messages, newest first."""
_QUERIES_AT_ONCE = 64


def _words_and_questions(text: str) -> list[str]:
    return regex.findall(r"\w+|\?", spaced(text))


def _words_and_punctuation(text: str) -> list[str]:
    return regex.findall(r"\w+|[^\w\s]", spaced(text))


def _turns(train: Sequence[Shard]) -> Iterator[tuple[Dialogue, int]]:
    return islice(((e.dialogue, turn) for e in examples_of(train) for turn in e.dialogue.agent_turns), _MAX_TURNS)


def _ranked(turn: int, texts: Sequence[str], count: int) -> list[Candidate]:
    return [Candidate(turn, rank, texts[min(rank, len(texts) - 1)]) for rank in range(count)]


class Commonest:
    """The baseline that always suggests the most frequent training replies."""

    def __init__(self, train: Sequence[Shard], count: int) -> None:
        replies = Counter(dialogue.messages[turn].content.strip() for dialogue, turn in _turns(train))
        self._replies = [text for text, _ in replies.most_common(count)]
        self._count = count

    def __call__(self, examples: list[Example]) -> list[Example]:
        return [e.dialogue.answered(lambda turn: _ranked(turn, self._replies, self._count)) for e in examples]


def _recent(dialogue: Dialogue, turn: int, back: int) -> str:
    earlier = (dialogue.messages[index] for index in reversed(range(turn)))
    spoken = (f"{message.role} {message.content}" for message in earlier if message.role in (USER, ASSISTANT))
    return next(islice(spoken, back - 1, None), "start")


class Tfidf:
    """Retrieves the replies to the most similar contexts, comparing the last few messages place by place."""

    def __init__(self, train: Sequence[Shard], count: int) -> None:
        turns = list(_turns(train))
        self._replies = [dialogue.messages[turn].content for dialogue, turn in turns]
        self._count = count
        self._words = TfidfVectorizer(
            ngram_range=(1, 2), sublinear_tf=True, tokenizer=_words_and_questions, token_pattern=None, dtype=np.float32
        )
        self._words.fit([_recent(*place, 1) for place in turns])
        self._known = self._vectors(turns).T.tocsr()

    def _vectors(self, turns: Sequence[tuple[Dialogue, int]]) -> Any:
        parts = (self._words.transform([_recent(*place, back + 1) for place in turns]) for back in range(len(_WEIGHTS)))
        return sparse.hstack([part * weight**0.5 for part, weight in zip(parts, _WEIGHTS, strict=True)]).tocsr()

    def __call__(self, examples: list[Example]) -> list[Example]:
        queries = self._vectors([(e.dialogue, turn) for e in examples for turn in e.dialogue.agent_turns])
        nearest = (
            [self._replies[index] for index in np.argsort(-row, kind="stable")[: self._count]]
            for start in range(0, queries.shape[0], _QUERIES_AT_ONCE)
            for row in (queries[start : start + _QUERIES_AT_ONCE] @ self._known).toarray()
        )
        return [e.dialogue.answered(lambda turn: _ranked(turn, next(nearest), self._count)) for e in examples]


class TfidfSelector:
    """Scores a response by its cosine with the whole context (Lowe et al. 2015)."""

    def __init__(self, train: Iterable[Example]) -> None:
        texts = (message.content for example in train for message in example.dialogue.messages)
        self._words = TfidfVectorizer(sublinear_tf=True, tokenizer=_words_and_punctuation, token_pattern=None).fit(
            islice(texts, _MAX_TURNS)
        )

    def _ranked(self, example: Example) -> Example:
        found = example.candidates
        if not found:
            return example
        turns = list(example.by_turn())
        contexts = (" ".join(m.content for m in spoken_before(example.dialogue.messages, turn)) for turn in turns)
        cosines = (self._words.transform(contexts) @ self._words.transform(c.text for c in found).T).toarray()
        scores = [float(cosines[turns.index(c.turn), index]) for index, c in enumerate(found)]
        ranked = (replace(c, measures=c.measures | {RANK_SCORE: s}) for c, s in zip(found, scores, strict=True))
        return Example(example.dialogue, tuple(ranked))

    def __call__(self, examples: list[Example]) -> list[Example]:
        return list(map(self._ranked, examples))


BASELINES: dict[str, Callable[[Sequence[Shard], int], Callable[[list[Example]], list[Example]]]] = {
    "commonest": Commonest,
    "tfidf": Tfidf,
}
