"""Suggestions for the next agent turn."""

import json
import logging
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from offrl.config.data import Reading
from offrl.config.loading import checked
from offrl.config.macros import Macro, MacroList
from offrl.config.showing import Showing
from offrl.corpus.dialogue import USER, Message
from offrl.corpus.formats.messages import parse_messages
from offrl.corpus.formats.names import Reader
from offrl.corpus.limits import check_depth, checked_text
from offrl.corpus.words import ENGLISH
from offrl.errors import UserError
from offrl.macros.templates import as_cleaned, filled, known_values, suiting
from offrl.models.metadata import MACROS, SUGGESTIONS, ModelMetadata, SelectorMetadata, require_whole
from offrl.storage.folder import Folder
from offrl.suggestion.choosing import BLANKS, FIRST, Calibration, covering

if TYPE_CHECKING:
    from offrl.generation.branches import ConversationCache, DecodeTask
    from offrl.macros.ranker import MacroRanker

log = logging.getLogger(__name__)
_NOT_ENGLISH = (
    "This model's chats are in `%s`, and the guard's rules for names and spelt-out numbers read English only. It "
    "still checks digits, links and addresses"
)
Filled = dict[str, tuple[int, Macro]]
"""By the text that would be shown: its number of blanks, and its macro."""
MAX_SUGGESTIONS = 32
MAX_TYPED = 1000
_MOST_MACRO_CHARACTERS = 20_000
"""The language model may have to read all of them."""
_RANKED = 6
"""A selector chooses among the pool for at least this many suggestions."""


def check_count(k: int) -> None:
    if not isinstance(k, int) or not 1 <= k <= MAX_SUGGESTIONS:
        raise UserError(f"k must be a whole number from 1 to {MAX_SUGGESTIONS}, not {k!r}.")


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

    def __post_init__(self) -> None:
        check_count(self.k)
        if not isinstance(self.fields, Mapping):
            raise UserError("fields must be a mapping from names to values.")
        check_depth(dict(self.fields), "fields")
        checked_text(json.dumps(dict(self.fields), ensure_ascii=False, default=str), "fields")
        if len(checked_text(self.typed, "typed")) > MAX_TYPED:
            raise UserError(f"typed is longer than the limit of {MAX_TYPED:,} characters.")


class Suggester:
    """A trained model that suggests replies."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        folder = Folder.at(model)
        self._showing = checked(Showing, options, "")
        metadata = ModelMetadata.read(folder)
        require_whole(folder)  # a wrong folder fails before torch is imported
        showing = self._showing
        self.cleaning = metadata.cleaning
        self._roles = metadata.prompt_format.roles
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        self._calibration = Calibration(**metadata.confidence) if metadata.confidence else None
        if showing.ranker:
            SelectorMetadata.read(Folder.at(showing.ranker))
            require_whole(Folder.at(showing.ranker))
        elif showing.min_confidence and not (self._calibration or (showing.approved and folder.has(MACROS))):
            raise UserError(f"{folder} has no confidences. Add its label to suggest.models, and run its job again.")
        from offrl.macros.ranker import MacroRanker
        from offrl.models.hardware import Hardware
        from offrl.suggestion.pool import PoolBuilder, Rules

        rules = Rules(showing.facts, showing.allow, showing.block)
        with folder.on_disk() as path:
            bank = path / SUGGESTIONS if metadata.confidence else None
            self._pools = PoolBuilder(path, bank, Hardware.detect(showing.precision), rules, showing.cache_mb << 20)
            self._macro_ranker = MacroRanker.load(path / MACROS) if (path / MACROS).is_dir() else None
        if not self._macro_ranker:
            self._pools.longest([macro.text for macro in showing.approved or ()])
        if self._pools.guard.language != ENGLISH and showing.facts != "keep":
            log.warning(_NOT_ENGLISH, self._pools.guard.language)
        self._selector = None
        if showing.ranker:
            from offrl.selection.selector import Selector

            with Folder.at(showing.ranker).on_disk() as path:
                self._selector = Selector(path, Hardware.detect(showing.precision))

    def suggest(
        self,
        messages: Sequence[Mapping[str, Any]],
        k: int = 3,
        typed: str = "",
        conversation: str | None = None,
        fields: Mapping[str, Any] | None = None,
        macros: Sequence[str | Mapping[str, Any]] | None = None,
    ) -> list[dict[str, Any]]:
        """Up to `k` different replies, each with its `text`, `confidence`, number of `blanks` and `cut_off`.

        Each begins with `typed`. Turns that name their `conversation` are faster after its first. With `macros`, or
        approved replies, only those that suit the conversation's `fields` are shown, each with any `id` that it has.
        """
        parsed = parse_messages(messages, "messages", Reader(Reading()))
        listed = None if macros is None else checked(MacroList, {"macros": macros}, "").macros
        request = SuggestRequest(parsed, k, typed, conversation, fields or {}, listed)
        for warning in set(self.ignored(request)) - self._warned:
            log.warning("%s", warning)
            self._warned.add(warning)
        return self.suggest_all([request])[0]

    def ignored(self, request: SuggestRequest) -> list[str]:
        """What the request holds that this model cannot use, in sentences."""
        if request.macros or self._showing.approved:
            return []
        roles = sorted({message.role for message in request.messages} - set(self._roles))
        warnings = [
            f"This model never learnt from {role} messages, and ignores them. See context.include." for role in roles
        ]
        if request.fields:
            warnings.append("Fields only choose and fill macros, and there are none.")
        return warnings

    def suggest_all(self, requests: Sequence[SuggestRequest]) -> list[list[dict[str, Any]]]:
        with self._lock:
            return self._pools.finish(map(self._search, requests))

    def start(self, request: SuggestRequest, result: "Future[list[dict[str, Any]]]") -> None:
        """For a server's one thread, which then calls `step` until `running` is 0."""
        self._pools.engine.start(self._search(request), result)

    def step(self) -> None:
        """One pass of the model, for every running request."""
        self._pools.engine.step()

    @property
    def running(self) -> int:
        return len(self._pools.engine)

    @property
    def cache(self) -> "ConversationCache":
        return self._pools.cache

    def _search(self, request: SuggestRequest) -> "DecodeTask[list[dict[str, Any]]]":
        messages = self.cleaning.messages(request.messages)
        macros = self._suiting(request)
        selector = self._selector
        if macros is not None and self._macro_ranker and not selector:
            return self._by_picks(request, messages, macros, self._macro_ranker)
        if request.macros and sum(map(len, macros or ())) > _MOST_MACRO_CHARACTERS:
            raise UserError(
                f"macros: without suggest.macros, a request may bring {_MOST_MACRO_CHARACTERS:,} characters."
            )
        # Without a name, the customer's first words mostly tell conversations apart. A clash only costs time.
        key = request.conversation or hash(next((message.content for message in messages if message.role == USER), ""))
        calibration = self._calibration
        count = max(request.k, _RANKED if selector else 1)
        pool = yield from self._pools.pool(
            messages, count, request.typed, key, None if macros is None else list(macros)
        )
        if selector:
            chances = selector.chances([(messages, len(messages), c.text) for c in pool])
        else:
            chances = [calibration.chance(c.measures) if calibration else c.measures["root_probability"] for c in pool]
        sure = [(c, chance) for c, chance in zip(pool, chances, strict=True) if chance >= self._showing.min_confidence]
        first = 0 if sure and sure[0][0].measures[FIRST] and not selector else None
        chosen = covering([c.text for c, _ in sure], [chance for _, chance in sure], request.k, first)
        suggestions = []
        for reply, chance in map(sure.__getitem__, chosen):
            confidence = chance if calibration or selector else None
            if macros:
                suggestions.append(_suggestion(reply.text, confidence, *macros[reply.text]))
            else:
                suggestions.append(
                    _suggestion(reply.text, confidence, int(reply.measures[BLANKS]), None, reply.cut_off)
                )
        return suggestions

    def _suiting(self, request: SuggestRequest) -> Filled | None:
        """None if replies are to be generated. Placeholders are filled from the chat as it came, before any masking."""
        macros = request.macros or self._showing.approved
        if not macros:
            return None
        values = known_values(request.messages, request.fields)
        sources = self._macro_ranker.sources if self._macro_ranker else {}
        found: Filled = {}
        for macro in suiting(macros, request.fields):
            text, blanks = filled(macro, values, sources.get(macro.name, {}))
            if not (blanks and self._showing.facts == "withhold"):
                found.setdefault(text.strip(), (blanks, macro))
        return found

    def _by_picks(
        self, request: SuggestRequest, messages: Sequence[Message], macros: Filled, ranker: "MacroRanker"
    ) -> list[dict[str, Any]]:
        fields = self.cleaning.masked(dict(request.fields))
        offered = [as_cleaned(macro, self.cleaning) for _, macro in macros.values()]
        chances = ranker.chances(messages, fields, offered) if offered else []
        return [
            _suggestion(text, chance, *macros[text])
            for chance, text in sorted(zip(chances, macros, strict=True), key=lambda pair: -pair[0])
            if chance >= self._showing.min_confidence
            and text.casefold().startswith(request.typed.casefold())
            and not self._pools.blocked.search(text)
        ][: request.k]


def _suggestion(
    text: str, chance: float | None, blanks: int, macro: Macro | None, cut_off: bool = False
) -> dict[str, Any]:
    found = {"text": text, "confidence": chance and round(chance, 2), "blanks": blanks, "cut_off": cut_off}
    return found | {"id": macro.id} if macro and macro.id else found
