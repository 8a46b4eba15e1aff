"""Help-centre articles, from a file or a request, and the passages that they are cut into."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from offrl.core.errors import UserError
from offrl.data.dialogue import Passage
from offrl.data.formats.markup import as_text
from offrl.data.formats.names import Reader
from offrl.data.formats.rows import cell_text, exact_id
from offrl.data.formats.side_tables import side_rows

log = logging.getLogger(__name__)
MOST_CHARACTERS = 50_000_000
_LONGEST_TITLE = 200
_LONGEST_WORD = 12
"""On average. It bounds a passage in a script that has no spaces."""
_TEXT = {"text": ("text", "body", "content", "answer")}
_ABOUT = {"id": ("id", "article id"), "title": ("title", "name", "subject", "question")}


@dataclass(frozen=True)
class Article:
    """A page that agents answer from."""

    id: str
    title: str
    text: str

    @classmethod
    def of(cls, given: Any, where: str) -> "Article":
        """Makes an article from a row. Without an id, it is known by its title."""
        if not isinstance(given, Mapping):
            raise UserError(f"{where}: an article is an object with `id`, `title` and `text`.")
        title, text = (" ".join(cell_text(given.get(key), where).split()) for key in ("title", "text"))
        name = cell_text(exact_id(given.get("id"), where), where) or title
        if not name or not text:
            raise UserError(f"{where}: an article needs some `text`, and an `id` or a `title`.")
        return cls(name, title[:_LONGEST_TITLE], text)

    def passages(self, words: int) -> Iterator[Passage]:
        """Cuts the article into passages that start with its title, and end with a sentence where they can."""
        rest = self.text
        while rest:
            part = " ".join(rest[: words * _LONGEST_WORD].split(" ")[:words])
            sentence_end = part.rfind(". ") + 1
            if len(part) < len(rest) and sentence_end > len(part) // 2:
                part = part[:sentence_end]
            yield Passage(self.id, f"{self.title}: {part}" if self.title else part)
            rest = rest[len(part) :].lstrip()


def checked_articles(given: Iterable[tuple[str, Any]]) -> tuple[Article, ...]:
    """Makes articles from pairs of a place, for error messages, and a row."""
    articles: dict[str, Article] = {}
    size = 0
    for where, each in given:
        article = Article.of(each, where)
        if articles.setdefault(article.id, article) != article:
            raise UserError(f"{where}: two articles have the id {article.id!r:.60}.")
        size += len(article.text)
        if size > MOST_CHARACTERS:
            raise UserError(f"{where}: the articles pass the limit of {MOST_CHARACTERS:,} characters. Use a retriever.")
    return tuple(articles.values())


def listed_articles(given: Any, origin: str) -> tuple[Article, ...]:
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise UserError(f"{origin}: expected a list of articles.")
    return checked_articles((f"{origin}.{index}", each) for index, each in enumerate(given))


def read_articles(place: str, reader: Reader) -> tuple[Article, ...]:
    """HTML becomes text. An article with none, such as a draft or a video, is skipped."""
    blank = []

    def with_text() -> Iterator[tuple[str, Any]]:
        for where, row in side_rows(place, _TEXT, _ABOUT, reader):
            text = as_text(cell_text(row["text"], where), None, reader)
            if text.strip():
                yield where, row | {"text": text}
            else:
                blank.append(where)

    articles = checked_articles(with_text())
    if blank and not articles:
        raise UserError(f"No article in {place} has any `text`.")
    if blank:
        log.warning("%d article(s) with no text skipped. The first: %s", len(blank), blank[0])
    return articles
