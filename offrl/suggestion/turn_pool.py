"""The searches for one turn's pool, once its prompt has been read."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch

from offrl.corpus.dialogue import CLICK_LOGIT, Candidate
from offrl.generation.branches import Branches, DecodeTask, together
from offrl.suggestion.bank import Bank, Neighbours
from offrl.suggestion.choosing import BLANKS, FIRST, click_features, covering
from offrl.suggestion.searches import Reply, Searches
from offrl.suggestion.wording import plainly
from offrl.tokens.tree import Ids

if TYPE_CHECKING:
    from offrl.suggestion.pool import Chat, PoolBuilder

_FEW = 3
"""For up to this many suggestions, a wider pool earns no more clicks."""
_FORKS = 3
_RETRIEVED = 6
_LOGGED = 0.1
"""As a draft, what an agent wrote counts this much against what the model did."""


def _drafts(bank: Bank | None, expected: dict[Ids, float], end: int, path: Ids, least: float, most: int) -> list[Ids]:
    return bank.drafter.drafts(path, expected, least, most, end) if bank else []


class TurnPool:
    """Finds the replies that may be shown at one turn."""

    def __init__(self, builder: "PoolBuilder", chat: "Chat", typed: str, branches: Branches, limit: int) -> None:
        self._builder = builder
        self._renderer = builder.renderer
        self._bank = builder.bank
        self._turn = len(chat.messages)
        self._branches = branches
        self._typed = typed
        self._start = builder.spellings.begun(typed) if typed else Reply(())
        self._check = builder.guard.checker([*chat.texts, typed])
        self._of_bank = builder.clicks.of_bank(branches.hidden[()][:1])[0] if builder.clicks else torch.empty(0)
        self._near = Neighbours({}, {}, {})
        guess = None
        if self._bank:
            self._near = self._bank.neighbours(branches.hidden[()][0])
            # A reply seldom holds a token that is neither common in the logs nor in its own chat.
            in_chat = torch.tensor([*{*branches.prompt, self._renderer.end}])
            guess = builder.model.best_among(torch.cat([self._bank.drafter.tokens, in_chat]))
        logged = {self._renderer.reply(text): _LOGGED * weight for text, weight in self._near.wide.items()}
        # Not a method, or a reference cycle would keep the turn's keys and values until the next garbage collection.
        drafts = partial(_drafts, self._bank, logged | self._near.written, self._renderer.end)
        self._searches = Searches(branches, builder.spellings, drafts, self._renderer.end, limit, guess)

    def generated(self, count: int, wide: bool) -> DecodeTask[list[Candidate]]:
        """The greedy reply first. Others are looked for if more are wanted, or if it may not be shown."""
        if count > _FEW or (count > 1 and (wide or self._typed or not self._near.wide)):
            greedy, others = yield from together([self._searches.greedy(self._start), self._others(count)])
            return [*self._shown(self._spoken([greedy]), first=True), *others]
        greedy = yield from self._searches.greedy(self._start)
        pool = self._shown(self._spoken([greedy]), first=True)
        if pool and count > 1:  # a logged reply is read in one pass, where a fork takes one for each token
            logged = yield from self._listed(count - 1, beside=pool[0].text)
            pool += self._shown(logged.items())
        if len({reply.text for reply in pool}) < count:
            pool += yield from self._others(count)
        return pool

    def predicted(self, count: int) -> DecodeTask[list[Candidate]]:
        """For a click model: the bank's best replies, and the greedy one. After typed text, other endings too."""
        builder = self._builder
        assert builder.clicks
        typed = self._typed
        searches: list[DecodeTask[Any]] = [self._searches.greedy(self._start)]
        if typed and count > 1:
            searches.append(self._searches.forks(self._start, count - 1))
        greedy, *forks = yield from together(searches)

        def may_show(text: str) -> bool:
            return text[: len(typed)].casefold() == typed.casefold() and not builder.blocked.search(text)

        banked = [
            Candidate(self._turn, 0, typed + text[len(typed) :], measures={CLICK_LOGIT: logit, FIRST: 0.0, BLANKS: 0.0})
            for text, logit in builder.clicks.chooser.best(self._of_bank, may_show)
            if builder.rules.allow is None or builder.rules.facts == "keep" or not self._check.blanked(text)[1]
        ]
        written = self._shown(self._spoken([greedy, *chain.from_iterable(forks)]))
        return [*banked, *(reply for reply in written if not reply.cut_off)]

    def approved(self, count: int, texts: Sequence[str]) -> DecodeTask[list[Candidate]]:
        """Each is shown as it was approved, whatever the letter case of what was typed."""
        listed = yield from self._listed(max(_RETRIEVED, 2 * count), texts)
        candidates = (self._candidate(text.strip(), reply, trusted=True) for text, reply in listed.items())
        return [candidate for candidate in candidates if candidate]

    def _others(self, count: int) -> DecodeTask[list[Candidate]]:
        searches = [self._searches.forks(self._start, max(_FORKS, count)), self._listed(max(_RETRIEVED, count))]
        forks, listed = yield from together(searches)
        return self._shown([*self._spoken(forks), *listed.items()])

    def _expected_replies(self, texts: list[str], count: int, beside: str | None) -> list[str]:
        """Those that the logs expect most, where `beside` is shown before them."""
        shown = [beside] if beside else []
        texts = [*shown, *(text for text in texts if text != beside)]
        support = [self._near.agreement(text)[1] for text in texts]
        order = covering(texts, support, count + len(shown), 0 if shown else None)
        return [texts[index] for index in order[len(shown) :] if support[index]]

    def _listed(
        self, count: int, approved: Sequence[str] | None = None, beside: str | None = None
    ) -> DecodeTask[dict[str, Reply]]:
        """The replies that the logs expect, and the likeliest approved ones."""
        builder = self._builder
        only_approved = approved is not None
        known = list(self._near.wide if approved is None else approved)
        begun = [text for text in known if text.casefold().startswith(self._typed.casefold())]
        allowed = [text for text in begun if not builder.blocked.search(text)]
        expected = self._expected_replies(allowed, count, beside)
        lists = [expected, allowed] if only_approved else [expected]
        spelt = {self._renderer.reply(text): text for each in lists for text in each}
        wanted = [[tokens for tokens, text in spelt.items() if text in each] for each in map(set, lists)]
        found = yield from together([self._searches.likeliest(replies, count) for replies in wanted])
        return {spelt[reply.tokens]: reply for each in found for reply in each}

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
        if self._builder.clicks:
            after = self._branches.hidden[reply.tokens[:-1]][0]
            measures[CLICK_LOGIT] = self._builder.clicks.of_reply(said, self._of_bank, after, reply.logprob)
        return Candidate(self._turn, 0, text, cut_off=reply.tokens[-1] != self._renderer.end, measures=measures)
