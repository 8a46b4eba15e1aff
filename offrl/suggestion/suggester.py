"""Suggestions for the next agent turn."""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from offrl.config.data import Reading
from offrl.config.loading import checked
from offrl.config.showing import Showing
from offrl.corpus.dialogue import USER, Message
from offrl.corpus.formats.messages import parse_messages
from offrl.corpus.formats.names import Reader
from offrl.corpus.limits import checked_text
from offrl.corpus.words import ENGLISH
from offrl.errors import UserError
from offrl.models.metadata import SUGGESTIONS, ModelMetadata, SelectorMetadata, require_whole
from offrl.storage.folder import Folder
from offrl.suggestion.choosing import BLANKS, FIRST, Calibration, covering

if TYPE_CHECKING:
    from offrl.generation.branches import ConversationCache, DecodeTask

log = logging.getLogger(__name__)
_NOT_ENGLISH = (
    "This model's chats are in `%s`, and the guard's rules for names and spelt-out numbers read English only. It "
    "still checks digits, links and addresses"
)
MAX_SUGGESTIONS = 32
MAX_TYPED = 1000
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

    def __post_init__(self) -> None:
        check_count(self.k)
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
        self._lock = threading.Lock()
        self._calibration = Calibration(**metadata.confidence) if metadata.confidence else None
        if showing.ranker:
            SelectorMetadata.read(Folder.at(showing.ranker))
            require_whole(Folder.at(showing.ranker))
        elif showing.min_confidence and not self._calibration:
            raise UserError(f"{folder} has no confidences. Add its label to suggest.models, and run its job again.")
        from offrl.models.hardware import Hardware
        from offrl.suggestion.pool import PoolBuilder, Rules

        rules = Rules(showing.facts, showing.allow, showing.block, showing.approved)
        with folder.on_disk() as path:
            bank = path / SUGGESTIONS if metadata.confidence else None
            self._pools = PoolBuilder(path, bank, Hardware.detect(showing.precision), rules, showing.cache_mb << 20)
        if self._pools.guard.language != ENGLISH and showing.facts != "keep":
            log.warning(_NOT_ENGLISH, self._pools.guard.language)
        self._selector = None
        if showing.ranker:
            from offrl.selection.selector import Selector

            with Folder.at(showing.ranker).on_disk() as path:
                self._selector = Selector(path, Hardware.detect(showing.precision))

    def suggest(
        self, messages: Sequence[Mapping[str, Any]], k: int = 3, typed: str = "", conversation: str | None = None
    ) -> list[dict[str, Any]]:
        """Up to `k` different replies, each with its `text`, `confidence`, number of `blanks` and `cut_off`.

        Each begins with `typed`. Turns that name their `conversation` are faster after its first.
        """
        parsed = parse_messages(messages, "messages", Reader(Reading()))
        return self.suggest_all([SuggestRequest(parsed, k, typed, conversation)])[0]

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
        # Without a name, the customer's first words mostly tell conversations apart. A clash only costs time.
        key = request.conversation or hash(next((message.content for message in messages if message.role == USER), ""))
        calibration = self._calibration
        selector = self._selector
        pool = yield from self._pools.pool(messages, max(request.k, _RANKED if selector else 1), request.typed, key)
        if selector:
            chances = selector.chances([(messages, len(messages), c.text) for c in pool])
        else:
            chances = [calibration.chance(c.measures) if calibration else c.measures["root_probability"] for c in pool]
        sure = [(c, chance) for c, chance in zip(pool, chances, strict=True) if chance >= self._showing.min_confidence]
        first = 0 if sure and sure[0][0].measures[FIRST] and not selector else None
        chosen = covering([c.text for c, _ in sure], [chance for _, chance in sure], request.k, first)
        return [
            {
                "text": reply.text,
                "confidence": round(chance, 2) if calibration or selector else None,
                "blanks": int(reply.measures[BLANKS]),
                "cut_off": reply.cut_off,
            }
            for reply, chance in map(sure.__getitem__, chosen)
        ]
