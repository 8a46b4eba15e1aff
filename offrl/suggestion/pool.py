"""The replies worth considering for one agent turn, from the model and from its logs."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offrl.corpus.dialogue import Candidate, Dialogue, Example, Grounding, Message
from offrl.errors import UserError
from offrl.generation.branches import Branches, ConversationCache, DecodeTask, Stepper, Visit
from offrl.generation.decoder import Decoder
from offrl.models.click_model import ClickModel
from offrl.models.hardware import Hardware
from offrl.suggestion.bank import Bank
from offrl.suggestion.by_clicks import ClickScorer
from offrl.suggestion.choosing import OWN_CHANCES
from offrl.suggestion.completing import MOST_TOKENS, Completer, Offer
from offrl.suggestion.facts import Guard, phrases
from offrl.suggestion.searches import Spellings
from offrl.suggestion.turn_pool import TurnPool

AT_ONCE = 16
"""Requests in one pass."""


@dataclass(frozen=True)
class Rules:
    """What may be suggested."""

    facts: str = "blank"
    """blank, withhold or keep."""
    allow: Sequence[str] | None = None
    """In place of the list that was drafted from the logs."""
    block: Sequence[str] = ()
    aim: str | None = None
    """In place of a click model's own."""
    min_confidence: float = 0.0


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
        """All that may vouch for a fact."""
        return [*(message.content for message in self.messages), *self.grounding.texts]


class PoolBuilder:
    """A loaded model with its bank and its rules, which builds a pool for any turn."""

    def __init__(self, path: Path, bank: Path | None, hardware: Hardware, rules: Rules, cache_bytes: int) -> None:
        self.model = Decoder.load(path, hardware)
        self.renderer = self.model.policy.renderer
        self.engine = Stepper(self.model)
        self.cache = ConversationCache(cache_bytes)
        self.bank = Bank.load(bank) if bank else None
        self.rules = rules
        self.blocked = phrases(rules.block)
        guard = self.bank.guard if self.bank else Guard()
        self.guard = guard if rules.allow is None else replace(guard, allowed=rules.allow)
        self.spellings = Spellings(self.renderer)
        clicks = ClickModel.load(path, hardware.device)
        self.clicks = ClickScorer(clicks, rules.aim) if clicks else None

    def longest(self, approved: Sequence[str]) -> int:
        """In tokens."""
        longest = max((len(self.renderer.reply(text)) for text in approved), default=0)
        if longest > self.renderer.positions // 2:
            raise UserError(f"An approved reply has {longest} tokens; the limit is {self.renderer.positions // 2}.")
        return longest

    @contextmanager
    def _opened(self, chat: Chat, reply_tokens: int) -> Iterator[Branches]:
        renderer = self.renderer
        prompt = renderer.prompt(renderer.contexts(chat.messages, chat.grounding)[-1])
        branches = self.cache.open(chat.conversation, prompt[reply_tokens - renderer.positions :])
        yield branches
        self.cache.keep(chat.conversation, branches)

    def _room_after(self, typed: str, more: int) -> int:
        limit = len(self.renderer.encode(typed)) + more
        if typed and limit > self.renderer.positions - 8:
            raise UserError("The typed text is too long for this model to complete.")
        return limit

    def pool(
        self, chat: Chat, count: int, typed: str = "", approved: Sequence[str] | None = None, wide: bool = False
    ) -> DecodeTask[list[Candidate]]:
        """Distinct replies that may be shown, with spare ones if `wide`. Their measures are a click's features."""
        limit = self._room_after(typed, self.renderer.prompt_format.max_new_tokens)
        with self._opened(chat, max(limit, self.longest(approved or ()))) as branches:
            yield Visit(branches, [])
            turn = TurnPool(self, chat, typed, branches, limit)
            if approved is not None:
                pool = yield from turn.approved(count, approved)
            else:
                pool = yield from (turn.predicted(count) if self.clicks else turn.generated(count, wide))
        if self.clicks:
            sure = [reply for reply in pool if OWN_CHANCES.chance(reply.measures) >= self.rules.min_confidence]
            return self.clicks.chooser.ordered(sure, count)
        distinct: dict[str, Candidate] = {}
        for candidate in pool:
            distinct.setdefault(candidate.text, replace(candidate, rank=len(distinct)))
        return list(distinct.values())

    @contextmanager
    def completing(self, chat: Chat, typed_tokens: int) -> Iterator[Completer]:
        check = self.guard.checker(chat.texts)

        def may_show(text: str, typed: int) -> bool:
            is_supported = self.rules.facts == "keep" or not check.blanked(text, typed)[1]
            return is_supported and not self.blocked.search(text)

        with self._opened(chat, min(typed_tokens + MOST_TOKENS, self.renderer.positions - 2)) as branches:
            yield Completer(branches, self.renderer, self.spellings, may_show)

    def completion(self, chat: Chat, typed: str, sure: float) -> DecodeTask[Offer | None]:
        with self.completing(chat, self._room_after(typed, MOST_TOKENS) - MOST_TOKENS) as completer:
            return (yield from completer.offer(typed, sure))

    def finish(self, searches: Iterable[DecodeTask[Any]]) -> list[Any]:
        """Each search's result, a few at a time."""
        results: list[Future[Any]] = []
        for search in searches:
            results.append(Future())
            self.engine.start(search, results[-1])
            while len(self.engine) >= AT_ONCE:
                self.engine.step()
        while len(self.engine):
            self.engine.step()
        return [result.result() for result in results]

    def for_every_turn(self, examples: list[Example], wide: bool) -> list[Example]:
        """Each dialogue is replayed as a server would see it."""

        def replay(index: int, example: Example) -> DecodeTask[Example]:
            pools = {}
            dialogue = example.dialogue
            for turn in dialogue.agent_turns:
                pools[turn] = yield from self.pool(Chat.before(dialogue, turn, index), 3, wide=wide)
            return dialogue.answered(pools.__getitem__)

        return self.finish(replay(*each) for each in enumerate(examples))
