"""Gives a chat its grounding. Training and serving both come here, so a model sees the same in each."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import read_versioned, write_versioned
from offrl.core.user_code import user_function
from offrl.data.dialogue import GROUNDING, USER, Dialogue, Grounding, Message, Passage
from offrl.data.formats.fields import flattened
from offrl.data.formats.names import identifier, plain
from offrl.data.grounding.articles import Article
from offrl.data.grounding.retrieval import OwnRetriever, Retriever, WordRetriever

GROUNDING_FOLDER = "grounding"
_FILE = "grounding.json"
_LONGEST_VALUE = 200
_REMEMBERED = 4096
_RETRIEVING_MESSAGES = 40
"""Only a chat's first customer messages retrieve, which bounds the work of a request."""


def _spelt(value: Any) -> str:
    text = ", ".join(map(identifier, value)) if isinstance(value, list) else identifier(value)
    text = " ".join(text.split())[:_LONGEST_VALUE]
    return text.lower() if text.lower() in ("true", "false") else text  # as a table and as JSON spell them


@dataclass(frozen=True)
class Grounder:
    """The fields that a model is shown, and where its articles come from. It is saved with the model."""

    fields: Sequence[str] = ()
    articles: Sequence[Article] = ()
    retriever: str | None = None
    count: int = 1
    words: int = 60
    folders: tuple[str, ...] = ()
    """Where to look for the retriever's module."""

    @classmethod
    def of_model(cls, model: Folder, retriever: str | None = None, folders: tuple[str, ...] = ()) -> "Grounder":
        """A model folder never names code to run, so a user's own retriever must be given again."""
        if not model.has(GROUNDING_FOLDER):
            return cls()
        saved = read_versioned(model / GROUNDING_FOLDER, _FILE)
        if saved["own_retriever"] and not retriever:
            raise UserError(
                f"{model} learnt from the articles of your own retriever. To serve or load it, name that with "
                "--retriever or retriever=. Only its job can evaluate it, or generate with it."
            )
        articles = [Article(**each) for each in saved["articles"]]
        return cls(saved["fields"], articles, retriever, saved["count"], saved["words"], folders)

    def save(self, model: Folder) -> None:
        content = {"fields": list(self.fields), "articles": list(map(asdict, self.articles))}
        settings = {"own_retriever": bool(self.retriever), "count": self.count, "words": self.words}
        write_versioned(model / GROUNDING_FOLDER, _FILE, content | settings)

    @property
    def retrieves(self) -> bool:
        return bool(self.articles or self.retriever)

    def __bool__(self) -> bool:
        return bool(self.fields) or self.retrieves

    @cached_property
    def retrieve(self) -> Retriever | None:
        if self.retriever:
            function = user_function(self.retriever, self.folders, "retriever")
            found: Retriever = OwnRetriever(self.retriever, function, self.words)
        elif self.articles:
            found = WordRetriever(self.articles, self.words)
        else:
            return None
        return lru_cache(_REMEMBERED)(found)  # each request holds the whole chat again

    def _ticket(self, fields: Mapping[str, Any]) -> str:
        values = {plain(name): _spelt(value) for name, value in flattened(fields).items()}
        return "\n".join(f"{name}: {values[plain(name)]}" for name in self.fields if values.get(plain(name)))

    def _passages(self, messages: Sequence[Message], retrieve: Retriever) -> list[Passage]:
        """Retrieves after each customer message, and keeps the passages whenever they change."""
        entered: list[Passage] = []
        current: list[Passage] = []
        asking = [index for index, message in enumerate(messages) if message.role == USER]
        for index in asking[:_RETRIEVING_MESSAGES]:
            found = retrieve(tuple(messages[: index + 1]), self.count)
            if found and found != current:
                entered += [replace(passage, after=index) for passage in found]
                current = found
        return entered

    def grounding(
        self, messages: Sequence[Message], fields: Mapping[str, Any], articles: Sequence[Article] | None = None
    ) -> Grounding:
        """`articles` take the place of the model's own. Their sender chose them, so the best is always shown."""
        retrieve = self.retrieve
        if articles is not None and self.retrieves:
            retrieve = WordRetriever(articles, self.words, least=0) if articles else None
        return Grounding(self._ticket(fields), tuple(self._passages(messages, retrieve)) if retrieve else ())

    def grounded(self, dialogue: Dialogue, keep: Collection[str] = ()) -> Dialogue:
        """Replaces a dialogue's fields by its grounding, but for those with a plain name in `keep`."""
        kept = {name: value for name, value in dialogue.fields.items() if plain(name) in keep}
        if self:
            kept[GROUNDING] = asdict(self.grounding(dialogue.messages, dialogue.fields))
        return dialogue if kept == dialogue.fields else replace(dialogue, fields=kept)
