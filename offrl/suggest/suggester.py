"""Suggestions for the next agent turn."""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offrl.core.config.loading import checked
from offrl.core.config.macros import Macro
from offrl.core.config.suggesting import SuggestOptions
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.data.dialogue import ARTICLE, CHANCE, USER, Message
from offrl.data.formats.fields import flattened
from offrl.data.formats.names import plain
from offrl.data.grounding.grounder import Grounder
from offrl.data.text.guard import Guard
from offrl.data.text.words import ENGLISH
from offrl.models.metadata import CALIBRATED, MACROS, ModelMetadata, require_whole, scorer_of
from offrl.models.sources import model_fingerprint
from offrl.suggest.calibration import BLANKS
from offrl.suggest.guard_file import required_guard, stored_guard
from offrl.suggest.macros.templates import applicable, as_cleaned, fields_used_by, filled, known_values
from offrl.suggest.request import SURE, Chat, SuggestRequest

if TYPE_CHECKING:
    from offrl.models.decoding.branches import ConversationCache, DecodeTask
    from offrl.suggest.macros.ranker import MacroRanker

log = logging.getLogger(__name__)
_NOT_ENGLISH = (
    "This model's chats are in `%s`. The guard blanks rare words, digits, links and addresses in any language, but "
    "it knows dates and spelt-out numbers only in English"
)
Filled = dict[str, tuple[int, Macro]]
"""By the text that would be shown: its number of blanks, and its macro."""
Suggestions = list[dict[str, Any]]
_MOST_MACRO_CHARACTERS = 20_000
"""The language model may have to read all of them."""


class Suggester:
    """A trained model that suggests replies."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        folder = Folder.at(model)
        settings = checked(SuggestOptions, options, "")
        metadata = ModelMetadata.of_writer(folder)
        require_whole(folder)  # a wrong folder fails before torch is imported
        self._settings = settings
        self._cleaning = metadata.cleaning
        self.cleaning = metadata.cleaning.for_logs
        """How a chat is cleaned before it is logged."""
        self.fingerprint = model_fingerprint(folder)
        self._roles = metadata.prompt_format.roles
        self._grounder = Grounder.of_model(folder, settings.retriever, (str(Path.cwd()),))
        if settings.retriever and ARTICLE not in self._roles:
            raise UserError(f"{folder} never learnt from articles, so it cannot use a retriever. See `grounding`.")
        self.has_own_retriever = bool(settings.retriever)
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        is_calibrated = (
            metadata.confidence or metadata.scorer in CALIBRATED or (settings.approved and folder.has(MACROS))
        )
        if settings.ranker:
            is_calibrated = scorer_of(Folder.at(settings.ranker)) in CALIBRATED
            require_whole(Folder.at(settings.ranker))
        if settings.min_confidence and not is_calibrated:
            if settings.ranker:
                raise UserError(f"{settings.ranker} orders replies but gives no confidences. Leave min_confidence out.")
            raise UserError(f"{folder} has no confidences. Add its label to suggest.models, and run its job again.")
        needs_guard = settings.facts != "keep" and not settings.approved
        self._load(folder, required_guard(folder) if needs_guard else stored_guard(folder) or Guard())

    def _load(self, folder: Folder, guard: Guard) -> None:
        from offrl.models.hardware import Hardware
        from offrl.suggest.macros.ranker import MacroRanker
        from offrl.suggest.pipeline import SuggestionPipeline
        from offrl.suggest.scorers import open_scorer

        settings = self._settings
        hardware = Hardware.named(settings.device, settings.precision)
        ranker = None
        if settings.ranker:
            with Folder.at(settings.ranker).on_disk() as path:
                ranker = open_scorer(path, hardware)
        with folder.on_disk() as path:
            self._pipeline = SuggestionPipeline.of_model(path, guard, hardware, settings, ranker)
            self._macro_ranker = MacroRanker.load(path / MACROS) if (path / MACROS).is_dir() else None
        self.renderer = self._pipeline.renderer
        if not self._macro_ranker:
            self._pipeline.longest([macro.text for macro in settings.approved or ()])
        if self._pipeline.guard.language != ENGLISH and settings.facts != "keep":
            log.warning(_NOT_ENGLISH, self._pipeline.guard.language)
        _ = self._grounder.retrieve  # indexes the articles now, rather than in the first request

    def suggest(
        self,
        messages: Sequence[Mapping[str, Any]],
        k: int = 3,
        typed: str = "",
        conversation: str | None = None,
        fields: Mapping[str, Any] | None = None,
        macros: Sequence[str | Mapping[str, Any]] | None = None,
        articles: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[dict[str, Any]]:
        """Up to `k` different replies, each with its `text`, `confidence`, number of `blanks` and `cut_off`.

        Each begins with `typed`. Turns that name their `conversation` are faster after its first. With `macros`, or
        approved replies, only those that suit the conversation's `fields` are shown, each with any `id` that it has.
        A model that reads articles names them under `sources`; `articles` take the place of its own.
        """
        about = {"typed": typed, "conversation": conversation, "fields": fields or {}}
        return self._answer(SuggestRequest.parsed(messages, macros, articles, k=k, **about))

    def complete(
        self,
        messages: Sequence[Mapping[str, Any]],
        typed: str = "",
        sure: float = SURE,
        conversation: str | None = None,
        fields: Mapping[str, Any] | None = None,
        articles: Sequence[Mapping[str, Any]] | None = None,
    ) -> dict[str, Any] | None:
        """The `text` to add to `typed`, and the `confidence` that it is exactly right. None if that is below `sure`."""
        about = {"typed": typed, "conversation": conversation, "fields": fields or {}}
        return next(iter(self._answer(SuggestRequest.parsed(messages, None, articles, sure=sure, **about))), None)

    def _answer(self, request: SuggestRequest) -> Suggestions:
        for warning in set(self.ignored(request)) - self._warned:
            log.warning("%s", warning)
            self._warned.add(warning)
        return self.suggest_all([request])[0]

    def ignored(self, request: SuggestRequest) -> list[str]:
        """What the request holds that this model cannot use, in sentences."""
        warnings = []
        if request.articles and ARTICLE not in self._roles:
            warnings.append("This model never learnt from articles, and ignores them. See `grounding`.")
        if request.macros or self._settings.approved:
            return warnings
        for role in sorted({message.role for message in request.messages} - set(self._roles)):
            warnings.append(f"This model never learnt from {role} messages, and ignores them. See context.include.")
        known = set(map(plain, self._grounder.fields))
        unknown = [f"{name:.40}" for name in flattened(request.fields) if plain(name) not in known]
        if unknown:
            warnings.append(f"This model never learnt from the fields {', '.join(unknown[:5])}. See `grounding`.")
        return warnings

    def used_fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The fields that the model or its macros read, masked for the log."""
        used = set(map(plain, self._grounder.fields)) | fields_used_by(self._settings.approved or ())
        kept = {name: value for name, value in flattened(fields).items() if plain(name) in used}
        return dict(self.cleaning.masked(kept))

    def suggest_all(self, requests: Sequence[SuggestRequest]) -> list[list[dict[str, Any]]]:
        with self._lock:
            return self._pipeline.finish(map(self._search, requests))

    def start(self, request: SuggestRequest, result: "Future[list[dict[str, Any]]]") -> None:
        """Begins a request. A server's one thread then calls `step` until `running` is 0."""
        self._pipeline.engine.start(self._search(request), result)

    def step(self) -> None:
        """One pass of the model, for every running request."""
        self._pipeline.engine.step()

    @property
    def running(self) -> int:
        return len(self._pipeline.engine)

    @property
    def cache(self) -> "ConversationCache":
        return self._pipeline.cache

    def grounded(self, request: SuggestRequest) -> SuggestRequest:
        """Retrieves the request's articles. Any thread may call it."""
        return replace(request, grounding=self._chat(request).grounding)

    def _chat(self, request: SuggestRequest) -> Chat:
        messages = self._cleaning.messages(request.messages)
        fields = self._cleaning.masked(dict(request.fields))
        grounding = request.grounding or self._grounder.grounding(messages, fields, request.articles)
        # Without a name, the customer's first words mostly tell conversations apart. A clash only costs time.
        opening = next((message.content for message in messages if message.role == USER), "")
        return Chat(messages, grounding, request.conversation or hash(opening))

    def _search(self, request: SuggestRequest) -> "DecodeTask[Suggestions]":
        macros = self._applicable(request)
        if request.sure is not None:
            if macros is not None:  # only approved replies may be shown
                return []
            offer = yield from self._pipeline.completion(self._chat(request), request.typed, request.sure)
            return [{"text": offer.text, "confidence": round(offer.chance, 2)}] if offer else []
        if macros is not None and self._macro_ranker and not self._settings.ranker:
            return self._by_picks(request, self._cleaning.messages(request.messages), macros, self._macro_ranker)
        if request.macros and sum(map(len, macros or ())) > _MOST_MACRO_CHARACTERS:
            raise UserError(
                f"macros: without suggest.macros, a request may bring {_MOST_MACRO_CHARACTERS:,} characters."
            )
        chat = self._chat(request)
        approved = None if macros is None else list(macros)
        replies = yield from self._pipeline.suggestions(chat, request.k, request.typed, approved)
        sources = {"sources": chat.grounding.sources} if ARTICLE in self._roles else {}
        suggestions = []
        for reply in replies:
            blanks, macro = macros[reply.text] if macros else (int(reply.measures[BLANKS]), None)
            chance = reply.measures.get(CHANCE)
            suggestions.append(_suggestion(reply.text, chance, blanks, macro, reply.cut_off and not macro) | sources)
        return suggestions

    def _applicable(self, request: SuggestRequest) -> Filled | None:
        """The macros that apply, filled from the unmasked chat. None if replies are to be generated."""
        macros = request.macros or self._settings.approved
        if not macros:
            return None
        values = known_values(request.messages, request.fields)
        sources = self._macro_ranker.sources if self._macro_ranker else {}
        found: Filled = {}
        for macro in applicable(macros, request.fields):
            text, blanks = filled(macro, values, sources.get(macro.name, {}))
            if not (blanks and self._settings.facts == "withhold"):
                found.setdefault(text.strip(), (blanks, macro))
        return found

    def _by_picks(
        self, request: SuggestRequest, messages: Sequence[Message], macros: Filled, ranker: "MacroRanker"
    ) -> list[dict[str, Any]]:
        fields = self._cleaning.masked(dict(request.fields))
        offered = [as_cleaned(macro, self._cleaning) for _, macro in macros.values()]
        chances = ranker.chances(messages, fields, offered) if offered else []
        return [
            _suggestion(text, chance, *macros[text])
            for chance, text in sorted(zip(chances, macros, strict=True), key=lambda pair: -pair[0])
            if chance >= self._settings.min_confidence
            and text.casefold().startswith(request.typed.casefold())
            and not self._pipeline.guard.blocks(text)
        ][: request.k]


def _suggestion(
    text: str, chance: float | None, blanks: int, macro: Macro | None, cut_off: bool = False
) -> dict[str, Any]:
    found = {"text": text, "confidence": chance and round(chance, 2), "blanks": blanks, "cut_off": cut_off}
    return found | {"id": macro.id} if macro and macro.id else found
