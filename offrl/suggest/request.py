"""What a caller asks of a model, checked against the limits."""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from offrl.core.config.data import Reading
from offrl.core.config.loading import checked
from offrl.core.config.macros import Macro, MacroList
from offrl.core.errors import UserError
from offrl.data.dialogue import ASSISTANT, GROUNDING, Candidate, Dialogue, Example, Grounding, Message
from offrl.data.formats.messages import parse_messages
from offrl.data.formats.names import Reader
from offrl.data.grounding.articles import Article, listed_articles
from offrl.data.limits import check_depth, checked_text

MAX_SUGGESTIONS = 32
MAX_TYPED = 1000
MAX_ARTICLES = 100
SURE = 0.3
"""The least chance of being exactly right at which a completion is offered."""
READING = 1.0
"""What reading a completion costs, in keystrokes: about a third of a second."""


def check_json(value: Any, name: str) -> None:
    check_depth(value, name)
    checked_text(json.dumps(value, ensure_ascii=False, default=str), name)


def chat_of(messages: Any) -> list[Message]:
    """Parses messages, keeping only roles and texts: other keys must not change how a message is used."""
    check_depth(messages, "messages")
    return [Message(m.role, m.content) for m in parse_messages(messages, "messages", Reader(Reading()))]


@dataclass(frozen=True)
class Chat:
    """What a model is shown for one turn."""

    messages: Sequence[Message]
    grounding: Grounding
    conversation: Hashable
    """Names its cache."""

    @classmethod
    def before(cls, dialogue: Dialogue, turn: int, conversation: Hashable) -> "Chat":
        return cls(dialogue.messages[:turn], dialogue.grounding.before(turn), conversation)

    @property
    def texts(self) -> list[str]:
        """The texts that may support a fact."""
        return [*(message.content for message in self.messages), *self.grounding.texts]

    def example(self, replies: Sequence[Candidate]) -> Example:
        """The chat as a dialogue whose last turn has these candidates."""
        dialogue = Dialogue("", (*self.messages, Message(ASSISTANT, "")), {GROUNDING: asdict(self.grounding)})
        return Example(dialogue, tuple(replies))


@dataclass(frozen=True)
class SuggestRequest:
    """A chat to suggest replies for."""

    messages: Sequence[Message]
    k: int = 3
    typed: str = ""
    conversation: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    macros: Sequence[Macro] | None = None
    """In place of the approved replies that the model was loaded with."""
    articles: Sequence[Article] | None = None
    """In place of the model's own."""
    sure: float | None = None
    """If given, the next few words are wanted in place of whole replies, at this chance or more."""
    grounding: Grounding | None = None
    """If its articles have been retrieved already."""

    def __post_init__(self) -> None:
        if not isinstance(self.k, int) or not 1 <= self.k <= MAX_SUGGESTIONS:
            raise UserError(f"k must be a whole number from 1 to {MAX_SUGGESTIONS}, not {self.k!r}.")
        if not isinstance(self.fields, Mapping):
            raise UserError("fields must be a mapping from names to values.")
        check_json([dict(self.fields)], "fields")  # a log stores them a level down
        if len(checked_text(self.typed, "typed")) > MAX_TYPED:
            raise UserError(f"typed is longer than the limit of {MAX_TYPED:,} characters.")
        if self.sure is not None and not (isinstance(self.sure, int | float) and 0 < self.sure <= 1):
            raise UserError(f"sure must be a number above 0 and at most 1, not {self.sure!r}.")

    @classmethod
    def parsed(cls, messages: Any, macros: Any = None, articles: Any = None, **rest: Any) -> "SuggestRequest":
        """Makes a request from plain lists and mappings."""
        if isinstance(macros, list):
            check_json(macros, "macros")
        if isinstance(articles, Sequence) and len(articles) > MAX_ARTICLES:
            raise UserError(f"articles: a request may bring at most {MAX_ARTICLES}.")
        return cls(
            chat_of(messages),
            macros=None if macros is None else checked(MacroList, {"macros": macros}, "").macros,
            articles=None if articles is None else listed_articles(articles, "articles"),
            **rest,
        )
