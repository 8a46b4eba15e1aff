"""The replies worth considering for one agent turn, from the model and from its logs."""

from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from offrl.corpus.dialogue import Candidate, Example, Message
from offrl.errors import UserError
from offrl.generation.branches import Branches, ConversationCache, DecodeTask, Stepper, Visit, together
from offrl.generation.decoding_model import DecodingModel
from offrl.models.hardware import Hardware
from offrl.suggestion.bank import Bank, Neighbours
from offrl.suggestion.choosing import BLANKS, FIRST, click_features, covering
from offrl.suggestion.facts import Guard, phrases
from offrl.suggestion.searches import Reply, Searches, Spellings
from offrl.suggestion.wording import plainly
from offrl.tokens.tree import Ids

_FORKS = 3
_RETRIEVED = 6
_LOGGED = 0.1
"""As a draft, what an agent wrote counts this much against what the model did."""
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


class PoolBuilder:
    """A loaded model with its bank and its rules, which builds a pool for any turn."""

    def __init__(self, path: Path, bank: Path | None, hardware: Hardware, rules: Rules, cache_bytes: int) -> None:
        self.model = DecodingModel.load(path, hardware)
        self.renderer = self.model.policy.renderer
        self.engine = Stepper(self.model)
        self.cache = ConversationCache(cache_bytes)
        self.bank = Bank.load(bank) if bank else None
        self.rules = rules
        self.blocked = phrases(rules.block)
        guard = self.bank.guard if self.bank else Guard()
        self.guard = guard if rules.allow is None else replace(guard, allowed=rules.allow)
        self.spellings = Spellings(self.renderer)

    def longest(self, approved: Sequence[str]) -> int:
        """In tokens."""
        longest = max((len(self.renderer.reply(text)) for text in approved), default=0)
        if longest > self.renderer.positions // 2:
            raise UserError(f"An approved reply has {longest} tokens; the limit is {self.renderer.positions // 2}.")
        return longest

    def pool(
        self,
        messages: Sequence[Message],
        count: int,
        typed: str,
        conversation: Hashable,
        approved: Sequence[str] | None = None,
    ) -> DecodeTask[list[Candidate]]:
        """Distinct replies that may be shown. Their measures are the features of a click."""
        renderer = self.renderer
        limit = len(renderer.encode(typed)) + renderer.prompt_format.max_new_tokens
        if typed and limit > renderer.positions - 8:
            raise UserError("The typed text is too long for this model to complete.")
        prompt = renderer.prompt(renderer.contexts(messages)[-1])[
            max(limit, self.longest(approved or ())) - renderer.positions :
        ]
        branches = self.cache.open(conversation, prompt)
        yield Visit(branches, [])
        turn = _TurnPool(self, messages, typed, branches, limit)
        if approved is None:
            pool = yield from turn.generated(count)
        else:
            pool = yield from turn.approved(count, approved)
        self.cache.keep(conversation, branches)
        distinct: dict[str, Candidate] = {}
        for candidate in pool:
            distinct.setdefault(candidate.text, replace(candidate, rank=len(distinct)))
        return list(distinct.values())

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

    def for_every_turn(self, examples: list[Example]) -> list[Example]:
        """Each dialogue is replayed as a server would see it."""

        def replay(index: int, example: Example) -> DecodeTask[Example]:
            pools = {}
            for turn in example.dialogue.agent_turns:
                pools[turn] = yield from self.pool(example.dialogue.messages[:turn], 3, "", index)
            return example.dialogue.answered(pools.__getitem__)

        return self.finish(replay(*each) for each in enumerate(examples))


class _TurnPool:
    """The searches for one turn, once its prompt has been read."""

    def __init__(
        self, builder: PoolBuilder, messages: Sequence[Message], typed: str, branches: Branches, limit: int
    ) -> None:
        self._builder = builder
        self._renderer = builder.renderer
        self._bank = builder.bank
        self._turn = len(messages)
        self._typed = typed
        self._start = builder.spellings.begun(typed) if typed else Reply(())
        self._check = builder.guard.checker([*(message.content for message in messages), typed])
        self._near = Neighbours({}, {}, {})
        guess = None
        if self._bank:
            self._near = self._bank.neighbours(branches.hidden[()][0])
            # A reply seldom holds a token that is neither common in the logs nor in its own chat.
            in_chat = torch.tensor([*{*branches.prompt, self._renderer.end}])
            guess = builder.model.best_among(torch.cat([self._bank.drafter.tokens, in_chat]))
        logged = {self._renderer.reply(text): _LOGGED * weight for text, weight in self._near.wide.items()}
        self._expected = logged | self._near.written
        self._searches = Searches(branches, builder.spellings, self._drafts, self._renderer.end, limit, guess)

    def generated(self, count: int) -> DecodeTask[list[Candidate]]:
        """The greedy reply first. Others are looked for if more are wanted, or if it may not be shown."""
        if count > 1:
            greedy, others = yield from together([self._searches.greedy(self._start), self._others(count)])
            return [*self._shown(self._spoken([greedy]), first=True), *others]
        greedy = yield from self._searches.greedy(self._start)
        pool = self._shown(self._spoken([greedy]), first=True)
        if not pool:
            pool = yield from self._others(count)
        return pool

    def approved(self, count: int, texts: Sequence[str]) -> DecodeTask[list[Candidate]]:
        """Each is shown as it was approved, whatever the letter case of what was typed."""
        listed = yield from self._listed(max(_RETRIEVED, 2 * count), texts)
        candidates = (self._candidate(text.strip(), reply, trusted=True) for text, reply in listed.items())
        return [candidate for candidate in candidates if candidate]

    def _others(self, count: int) -> DecodeTask[list[Candidate]]:
        searches = [self._searches.forks(self._start, max(_FORKS, count)), self._listed(max(_RETRIEVED, count))]
        forks, listed = yield from together(searches)
        return self._shown([*self._spoken(forks), *listed.items()])

    def _listed(self, count: int, approved: Sequence[str] | None = None) -> DecodeTask[dict[str, Reply]]:
        """The replies that the logs expect, and the likeliest approved ones."""
        builder = self._builder
        only_approved = approved is not None
        known = list(self._near.wide if approved is None else approved)
        begun = [text for text in known if text.casefold().startswith(self._typed.casefold())]
        allowed = [text for text in begun if not builder.blocked.search(text)]
        support = [self._near.agreement(text)[1] for text in allowed]
        expected = [allowed[index] for index in covering(allowed, support, count) if support[index]]
        lists = [expected, allowed] if only_approved else [expected]
        spelt = {self._renderer.reply(text): text for each in lists for text in each}
        wanted = [[tokens for tokens, text in spelt.items() if text in each] for each in map(set, lists)]
        found = yield from together([self._searches.likeliest(replies, count) for replies in wanted])
        return {spelt[reply.tokens]: reply for each in found for reply in each}

    def _drafts(self, path: Ids, least: float, most: int) -> list[Ids]:
        return self._bank.drafter.drafts(path, self._expected, least, most, self._renderer.end) if self._bank else []

    def _spoken(self, replies: Iterable[Reply | None]) -> list[tuple[str, Reply]]:
        return [(self._renderer.decode(reply.tokens), reply) for reply in replies if reply]

    def _shown(self, replies: Iterable[tuple[str, Reply]], first: bool = False) -> list[Candidate]:
        typed = self._typed
        trusted = self._builder.rules.facts == "keep"
        found = []
        for said, reply in replies:
            text = typed + said[len(typed) :].rstrip() if typed else said.strip()
            candidate = self._candidate(text, reply, trusted, first)
            if candidate:
                found.append(candidate)
        return found

    def _candidate(self, said: str, reply: Reply, trusted: bool, first: bool = False) -> Candidate | None:
        """None if it may not be shown. The facts of a `trusted` reply need no support."""
        text, blanks = (said, 0) if trusted else self._check.blanked(said, len(self._typed))
        is_withheld = blanks and self._builder.rules.facts == "withhold"
        if not said.strip() or self._builder.blocked.search(said) or is_withheld:
            return None
        recurrences = self._bank.counts.get(plainly(said), 0) if self._bank else 0
        measures = click_features(reply.logprob, len(reply.tokens), self._near.agreement(said), recurrences)
        measures |= {FIRST: float(first), BLANKS: float(blanks)}
        return Candidate(self._turn, 0, text, cut_off=reply.tokens[-1] != self._renderer.end, measures=measures)
