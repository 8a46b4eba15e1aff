"""The replies worth considering for one agent turn, from the model and from its logs."""

from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from offrl.corpus.dialogue import Candidate, Example, Message
from offrl.errors import UserError
from offrl.generation.branches import ConversationCache, Search, Stepper, Visit, together
from offrl.generation.decoding_model import DecodingModel
from offrl.models.hardware import Hardware
from offrl.suggestion.bank import Bank, Neighbours
from offrl.suggestion.choosing import BLANKS, FIRST, covering, signs
from offrl.suggestion.facts import Guard, phrases
from offrl.suggestion.searches import Reply, Searches, Spellings
from offrl.suggestion.wording import plainly

_FORKS = 3
_RETRIEVED = 6
_LOGGED = 0.1
"""As a draft, what an agent wrote counts this much against what the model did."""
AT_ONCE = 16
"""Requests in one pass."""


@dataclass(frozen=True)
class Rules:
    facts: str = "blank"
    """blank, withhold or keep."""
    allow: Sequence[str] | None = None
    """In place of the list that was drafted from the logs."""
    block: Sequence[str] = ()
    approved: Sequence[str] | None = None


class Pools:
    def __init__(self, path: Path, bank: Path | None, hardware: Hardware, rules: Rules, cache_bytes: int) -> None:
        self._model = model = DecodingModel.load(path, hardware)
        self.engine, self.cache, self._renderer = Stepper(model), ConversationCache(cache_bytes), model.policy.renderer
        self._bank, self._rules, self._blocked = Bank.load(bank) if bank else None, rules, phrases(rules.block)
        guard = self._bank.guard if self._bank else Guard()
        self._guard = guard if rules.allow is None else replace(guard, allowed=rules.allow)
        self._spellings = Spellings(self._renderer)
        self._approved = {text: self._renderer.reply(text) for text in rules.approved or ()}
        self._longest = max(map(len, self._approved.values()), default=0)
        if self._longest > self._renderer.positions // 2:
            raise UserError(
                f"An approved reply has {self._longest} tokens; the limit is {self._renderer.positions // 2}."
            )

    def _listed(self, search: Searches, near: Neighbours, typed: str, count: int) -> Search[dict[str, Reply]]:
        """The likeliest approved replies, and those that the logs expect."""
        texts = self._approved if self._rules.approved is not None else near.wide
        texts = [text for text in texts if text.casefold().startswith(typed.casefold())]  # type: ignore[assignment]
        allowed = [text for text in texts if not self._blocked.search(text)]
        support = [near.agreement(text)[1] for text in allowed]
        chosen = [allowed[index] for index in covering(allowed, support, count) if support[index]]
        lists = [chosen, *([allowed] if self._rules.approved is not None else [])]
        spelt = {self._approved.get(text) or self._renderer.reply(text): text for each in lists for text in each}
        wanted = [[tokens for tokens, text in spelt.items() if text in each] for each in map(set, lists)]
        found = yield from together([search.likeliest(replies, count) for replies in wanted])
        return {spelt[reply.tokens]: reply for each in found for reply in each}

    def pool(
        self, messages: Sequence[Message], count: int, typed: str, conversation: Hashable
    ) -> Search[list[Candidate]]:
        """Distinct replies that may be shown. Their measures are the signs of a click."""
        renderer, bank, start = self._renderer, self._bank, self._spellings.begun(typed) if typed else Reply(())
        limit = len(renderer.encode(typed)) + renderer.markup.max_new_tokens
        if typed and limit > renderer.positions - 8:
            raise UserError("The typed text is too long for this model to complete.")
        prompt = renderer.prompt(renderer.contexts(messages)[-1])[max(limit, self._longest) - renderer.positions :]
        branches = self.cache.open(conversation, prompt)
        yield Visit(branches, [])
        near = bank.neighbours(branches.hidden[()][0]) if bank else Neighbours({}, {}, {})
        expected = {renderer.reply(text): _LOGGED * weight for text, weight in near.wide.items()} | near.written

        def drafts(path: Any, least: float, most: int) -> list[Any]:
            return bank.drafter.drafts(path, expected, least, most, renderer.end) if bank else []

        # A reply seldom holds a token that is neither common in the logs nor in its own chat.
        likely = torch.tensor([*{*prompt, renderer.end}])
        guess = self._model.best_among(torch.cat([bank.drafter.tokens, likely])) if bank else None
        search = Searches(branches, self._spellings, drafts, renderer.end, limit, guess)
        check = self._guard.checker([*(message.content for message in messages), typed])

        def shown(replies: Iterable[tuple[str, Reply]], first: bool = False) -> list[Candidate]:
            found = []
            for said, reply in replies:
                said = typed + said[len(typed) :].rstrip() if typed else said.strip()
                trusted = self._rules.facts == "keep" or self._rules.approved is not None
                text, blanks = (said, 0) if trusted else check.blanked(said, len(typed))
                if not said.strip() or self._blocked.search(said) or (blanks and self._rules.facts == "withhold"):
                    continue
                recurrences = bank.counts.get(plainly(said), 0) if bank else 0
                measures = signs(reply.logprob, len(reply.tokens), near.agreement(said), recurrences)
                measures |= {FIRST: float(first), BLANKS: float(blanks)}
                found.append(
                    Candidate(len(messages), 0, text, cut_off=reply.tokens[-1] != renderer.end, measures=measures)
                )
            return found

        def spoken(replies: Iterable[Reply | None]) -> list[tuple[str, Reply]]:
            return [(renderer.decode(reply.tokens), reply) for reply in replies if reply]

        def others() -> Search[list[Candidate]]:
            searches = [
                search.forks(start, max(_FORKS, count)),
                self._listed(search, near, typed, max(_RETRIEVED, count)),
            ]
            forks, listed = yield from together(searches)
            return shown([*spoken(forks), *listed.items()])

        if self._rules.approved is not None:
            listed = yield from self._listed(search, near, typed, max(_RETRIEVED, 2 * count))
            typed = ""  # an approved reply is shown as it was approved
            pool = shown(listed.items())
        else:
            greedy, *rest = yield from together([search.greedy(start), *([others()] if count > 1 else [])])
            pool = shown(spoken([greedy]), first=True)
            pool += rest[0] if rest else [] if pool else (yield from others())
        self.cache.keep(conversation, branches)
        distinct = {candidate.text: candidate for candidate in reversed(pool)}
        ordered = (distinct[text] for text in dict.fromkeys(candidate.text for candidate in pool))
        return [replace(candidate, rank=rank) for rank, candidate in enumerate(ordered)]

    def finish(self, searches: Iterable[Search[Any]]) -> list[Any]:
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

        def replay(index: int, example: Example) -> Search[Example]:
            pools = {}
            for turn in example.dialogue.agent_turns:
                pools[turn] = yield from self.pool(example.dialogue.messages[:turn], 3, "", index)
            return example.dialogue.answered(pools.__getitem__)

        return self.finish(replay(*each) for each in enumerate(examples))
