"""From a chat to its suggestions: propose, guard, score, select. Evaluation, replay and the server all call this."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from offrl.core.config.suggesting import SuggestOptions
from offrl.core.errors import UserError
from offrl.data.dialogue import CHANCE, CLICK_LOGIT, Candidate, Example
from offrl.data.text.guard import ChatGuard, Guard
from offrl.data.text.words import wording_key
from offrl.models.click_model import ClickModel
from offrl.models.decoding.branches import Branches, ConversationCache, DecodeTask, PathQuery, Stepper, together
from offrl.models.decoding.decoder import Decoder
from offrl.models.hardware import Hardware
from offrl.models.metadata import CLICK_HEAD, SUGGESTIONS, ModelMetadata
from offrl.suggest.calibration import BLANKS, FIRST, OWN_CHANCES, Calibration, click_features
from offrl.suggest.click_head import ClickScorer
from offrl.suggest.completing import MOST_TOKENS, Completer, Offer
from offrl.suggest.index import ReplyIndex
from offrl.suggest.request import Chat
from offrl.suggest.scorers import ReplyScorer
from offrl.suggest.searches import Spellings
from offrl.suggest.selecting import filled_up, select
from offrl.suggest.sources import Proposal, TurnSources

AT_ONCE = 16
"""Requests in one pass."""
_RANKED = 6
"""A ranker chooses among the pool for at least this many suggestions."""


def _needs_no_support(guard: ChatGuard, text: str) -> bool:
    return not guard.blanked(text)[1]


class SuggestionPipeline:
    """A loaded model with its index and its guard."""

    def __init__(
        self,
        path: Path,
        index: ReplyIndex | None,
        guard: Guard,
        hardware: Hardware,
        options: SuggestOptions | None = None,
        ranker: ReplyScorer | None = None,
    ) -> None:
        options = self.options = options or SuggestOptions(
            cache_mb=hardware.spare_bytes(1 << 29) >> 20, precision="auto"
        )
        metadata = ModelMetadata.read(path)
        self.model = Decoder.load(path, hardware, halved=options.precision == "mixed")
        self.renderer = self.model.policy.renderer
        self.engine = Stepper(self.model)
        self.cache = ConversationCache(options.cache_mb << 20)
        self.index = index
        allowed = guard.allowed if options.allow is None else options.allow
        self.guard = replace(guard, allowed=allowed, blocked=options.block, facts=options.facts)
        self._for_anyone = lru_cache(1 << 14)(partial(_needs_no_support, self.guard.for_chat([])))
        self._spellings = Spellings(self.renderer)
        self._ranker = ranker
        self._clicks = None
        self._calibration = Calibration(**metadata.confidence) if metadata.confidence else None
        if metadata.scorer == CLICK_HEAD:
            self._clicks = ClickScorer(ClickModel.load(path, hardware.device), options.aim)
            self._calibration = OWN_CHANCES

    @classmethod
    def of_model(
        cls,
        path: Path,
        guard: Guard,
        hardware: Hardware,
        options: SuggestOptions | None = None,
        ranker: ReplyScorer | None = None,
    ) -> "SuggestionPipeline":
        """Loads an exported model, with any index in its folder."""
        index = ReplyIndex.load(path / SUGGESTIONS) if (path / SUGGESTIONS).is_dir() else None
        return cls(path, index, guard, hardware, options, ranker)

    def suggestions(
        self, chat: Chat, count: int, typed: str = "", approved: Sequence[str] | None = None
    ) -> DecodeTask[list[Candidate]]:
        """Up to `count` replies, best first. Each has the measure CHANCE if its scorer is calibrated."""
        by_length = self.options.aim == "keystrokes"
        wanted = max(count, _RANKED if self._ranker else 1, 2 if by_length else 1)
        pool = yield from self.pool(chat, wanted, typed, approved, wide=by_length)
        if self._ranker:
            (example,) = self._ranker.rank([chat.example(pool)])
            pool = list(example.candidates)
        elif self._calibration:
            pool = [self._calibration.scored(reply) for reply in pool]
        sure = [reply for reply in pool if reply.measures.get(CHANCE, 1) >= self.options.min_confidence]
        return select(sure, count, self.options.aim)

    def pool(
        self, chat: Chat, count: int, typed: str = "", approved: Sequence[str] | None = None, wide: bool = False
    ) -> DecodeTask[list[Candidate]]:
        """Distinct replies that may be shown, with spare ones if `wide`. Their measures are a click's features."""
        limit = self._room_after(typed, self.renderer.prompt_format.max_new_tokens)
        guard = self.guard.for_chat([*chat.texts, typed])
        pool: list[Candidate] = []
        with self._opened(chat, max(limit, self.longest(approved or ()))) as branches:
            yield PathQuery(branches, [])
            turn = TurnSources(
                self.model, self.index, self._clicks, self.guard, self._spellings, branches, typed, limit
            )
            for sources in turn.rounds(count, wide, approved, pool):
                proposed = yield from together([source() for source in sources])
                for proposal in chain.from_iterable(proposed):
                    if shown := self._guarded(proposal, guard, len(typed)):
                        measures = self._measures(proposal, turn, branches) | {BLANKS: float(shown[1])}
                        cut_off = bool(proposal.reply and proposal.reply.tokens[-1] != self.renderer.end)
                        pool.append(Candidate(len(chat.messages), 0, shown[0], cut_off=cut_off, measures=measures))
                if len({reply.text for reply in pool}) >= count:
                    break
        if self._clicks:
            least = 0.0 if self._ranker else self.options.min_confidence
            whole = [reply for reply in pool if approved is not None or not reply.cut_off]
            return self._clicks.bank.ordered([r for r in whole if OWN_CHANCES.chance(r.measures) >= least], count)
        distinct: dict[str, Candidate] = {}
        for reply in pool:
            distinct.setdefault(reply.text, replace(reply, rank=len(distinct)))
        return list(distinct.values())

    def _guarded(self, proposal: Proposal, guard: ChatGuard, typed: int) -> tuple[str, int] | None:
        if proposal.reply:
            return guard.shown(proposal.text, typed, proposal.is_vetted)
        # The click bank offers hundreds at each turn, and nearly all need no support from any chat.
        shown = guard.shown(proposal.text, typed, self._for_anyone(proposal.text))
        return None if shown and shown[1] else shown

    def _measures(self, proposal: Proposal, turn: TurnSources, branches: Branches) -> dict[str, float]:
        text, reply = proposal.text, proposal.reply
        if reply is None:
            return {CLICK_LOGIT: proposal.logit, FIRST: 0.0}
        recurrences = self.index.counts.get(wording_key(text), 0) if self.index else 0
        measures = click_features(reply.logprob, len(reply.tokens), turn.near.agreement(text), recurrences)
        if self._clicks:
            after = branches.hidden[reply.tokens[:-1]][0]
            measures[CLICK_LOGIT] = self._clicks.of_reply(text, turn.bank_logits, after, reply.logprob)
        return measures | {FIRST: float(proposal.is_greedy and not self._clicks)}

    def longest(self, approved: Sequence[str]) -> int:
        """The tokens of the longest approved reply. One that the model could not read is refused."""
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

    @contextmanager
    def completing(self, chat: Chat, typed_tokens: int) -> Iterator[Completer]:
        guard = self.guard.for_chat(chat.texts)
        with self._opened(chat, min(typed_tokens + MOST_TOKENS, self.renderer.positions - 2)) as branches:
            yield Completer(
                branches, self.renderer, self._spellings, lambda text, typed: guard.shown(text, typed) == (text, 0)
            )

    def completion(self, chat: Chat, typed: str, sure: float) -> DecodeTask[Offer | None]:
        with self.completing(chat, self._room_after(typed, MOST_TOKENS) - MOST_TOKENS) as completer:
            return (yield from completer.offer(typed, sure))

    def finish(self, searches: Iterable[DecodeTask[Any]]) -> list[Any]:
        """Runs the searches, a few at a time, and returns their results."""
        results: list[Future[Any]] = []
        for search in searches:
            results.append(Future())
            self.engine.start(search, results[-1])
            while len(self.engine) >= AT_ONCE:
                self.engine.step()
        while len(self.engine):
            self.engine.step()
        return [result.result() for result in results]

    def for_every_turn(self, examples: list[Example], count: int, wide: bool = False) -> list[Example]:
        """Gives each agent turn its pool, replaying each dialogue as a server would see it."""

        def replay(index: int, example: Example) -> DecodeTask[Example]:
            pools = {}
            dialogue = example.dialogue
            for turn in dialogue.agent_turns:
                pool = yield from self.pool(Chat.before(dialogue, turn, index), count, wide=wide)
                pools[turn] = filled_up(pool, count) if self._clicks else pool
            return dialogue.answered(pools.__getitem__)

        return self.finish(replay(*each) for each in enumerate(examples))
