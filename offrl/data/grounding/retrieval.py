"""Finding the passages that suit a chat: by their words, or with a user's own function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offrl.core.errors import UserError
from offrl.data.dialogue import USER, Message, Passage
from offrl.data.grounding.articles import Article
from offrl.data.text.words import words

Retriever = Callable[[Sequence[Message], int], list[Passage]]
"""From a chat so far to at most so many passages, best first."""
LEAST_MATCH = 0.08
_STEM = 5
_ASKED_MESSAGES = 12
_ASKED_CHARACTERS = 1000


def _stems(text: str) -> list[str]:
    """Cutting words short joins their endings in any language that has them."""
    return [word[:_STEM] for word in words(text)]


class WordRetriever:
    """Compares what the customer has said with each article, and then with its passages, by TF-IDF."""

    def __init__(self, articles: Sequence[Article], passage_words: int, least: float = LEAST_MATCH) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer

        self._articles = articles
        self._passage_words = passage_words
        self._least = least
        self._words = TfidfVectorizer(analyzer=lambda text: _stems(text) or [""], sublinear_tf=True, dtype=np.float32)
        self._texts = self._words.fit_transform([f"{each.title} {each.text}" for each in articles])
        self._texts = (self._texts + self._words.transform([each.title for each in articles])) / 2
        self._passages: dict[int, tuple[list[Passage], Any]] = {}

    def _best_passage(self, index: int, query: Any) -> Passage:
        if index not in self._passages:
            passages = list(self._articles[index].passages(self._passage_words))
            self._passages[index] = passages, self._words.transform([passage.text for passage in passages])
        passages, vectors = self._passages[index]
        return passages[int((vectors @ query).toarray().argmax())]

    def __call__(self, messages: Sequence[Message], count: int) -> list[Passage]:
        asked = [message.content[:_ASKED_CHARACTERS] for message in messages if message.role == USER]
        query = self._words.transform([" ".join(asked[-_ASKED_MESSAGES:])]).T
        matches = (self._texts @ query).toarray()[:, 0]
        best = np.argsort(-matches, kind="stable")[:count].tolist()
        return [self._best_passage(index, query) for index in best if matches[index] >= self._least]


@dataclass(frozen=True)
class OwnRetriever:
    """A user's function of (messages, count), which returns articles. The opening passage of each is used."""

    name: str
    function: Callable[..., Any]
    passage_words: int

    def __call__(self, messages: Sequence[Message], count: int) -> list[Passage]:
        try:
            found = self.function([{"role": each.role, "content": each.content} for each in messages], count)
        except Exception as error:
            raise UserError(f"The retriever {self.name} raised {type(error).__name__}: {error}") from error
        if not isinstance(found, list | tuple):
            raise UserError(f"The retriever {self.name} must return a list of articles.")
        articles = (Article.of(each, f"The retriever {self.name}") for each in found[:count])
        return [next(article.passages(self.passage_words)) for article in articles]
