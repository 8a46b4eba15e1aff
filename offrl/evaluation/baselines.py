"""Two baselines that need no training: the commonest replies, and the replies to the most similar contexts."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from offrl.corpus.dialogue import ASSISTANT, USER, Candidate, Dialogue, Example
from offrl.corpus.shards import Shard, examples_of

_MAX_TURNS = 200_000
_WEIGHTS = (1.0, 1.0, 0.5, 0.25)
"""Of the last messages, newest first."""
_QUERIES_AT_ONCE = 64


def _turns(train: Sequence[Shard]) -> Iterator[tuple[Dialogue, int]]:
    return islice(((e.dialogue, turn) for e in examples_of(train) for turn in e.dialogue.agent_turns), _MAX_TURNS)


def _ranked(turn: int, texts: Sequence[str], count: int) -> list[Candidate]:
    return [Candidate(turn, rank, texts[min(rank, len(texts) - 1)]) for rank in range(count)]


class Commonest:
    def __init__(self, train: Sequence[Shard], count: int) -> None:
        replies = Counter(dialogue.messages[turn].content.strip() for dialogue, turn in _turns(train))
        self._replies, self._count = [text for text, _ in replies.most_common(count)], count

    def __call__(self, examples: list[Example]) -> list[Example]:
        return [e.dialogue.answered(lambda turn: _ranked(turn, self._replies, self._count)) for e in examples]


def _recent(dialogue: Dialogue, turn: int, back: int) -> str:
    earlier = (dialogue.messages[index] for index in reversed(range(turn)))
    spoken = (f"{message.role} {message.content}" for message in earlier if message.role in (USER, ASSISTANT))
    return next(islice(spoken, back - 1, None), "start")


class Tfidf:
    """Each of the last few messages is compared with the message in the same place."""

    def __init__(self, train: Sequence[Shard], count: int) -> None:
        turns = list(_turns(train))
        self._replies, self._count = [dialogue.messages[turn].content for dialogue, turn in turns], count
        self._words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|\?", dtype=np.float32)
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


BASELINES: dict[str, Callable[[Sequence[Shard], int], Callable[[list[Example]], list[Example]]]] = {
    "commonest": Commonest,
    "tfidf": Tfidf,
}
