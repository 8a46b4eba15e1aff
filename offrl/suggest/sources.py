"""Proposes replies for one turn: the model's own, the bank's, and approved ones."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from offrl.data.dialogue import Candidate
from offrl.data.text.guard import Guard
from offrl.models.decoding.branches import Branches, DecodeTask, together
from offrl.models.decoding.decoder import Decoder
from offrl.models.tokens.tree import Ids
from offrl.suggest.click_head import ClickScorer
from offrl.suggest.index import Neighbours, ReplyIndex
from offrl.suggest.searches import Reply, Searches, Spellings
from offrl.suggest.selecting import covering

_FEW = 3
"""For up to this many suggestions, a wider pool earns no more clicks."""
_FORKS = 3
_RETRIEVED = 6
_LOGGED = 0.1
"""As a draft, what an agent wrote counts this much against what the model did."""


@dataclass(frozen=True)
class Proposal:
    """A reply that has yet to be guarded and scored."""

    text: str
    reply: Reply | None = None
    """Its tokens, unless the click head has scored it without reading it."""
    logit: float = 0.0
    """The click head's score in that case."""
    is_greedy: bool = False
    is_vetted: bool = False
    """A person approved it, or the guard passed it when the bank was built."""


ReplySource = Callable[[], DecodeTask[list[Proposal]]]


def _drafts(
    index: ReplyIndex | None, expected: dict[Ids, float], end: int, path: Ids, least: float, most: int
) -> list[Ids]:
    return index.drafter.drafts(path, expected, least, most, end) if index else []


class TurnSources:
    """The sources of one turn, which share its prompt and each pass of the model."""

    def __init__(
        self,
        model: Decoder,
        index: ReplyIndex | None,
        clicks: ClickScorer | None,
        guard: Guard,
        spellings: Spellings,
        branches: Branches,
        typed: str,
        limit: int,
    ) -> None:
        renderer = self._renderer = model.policy.renderer
        self._clicks = clicks
        self._guard = guard
        self._typed = typed
        self._start = spellings.begun(typed) if typed else Reply(())
        self.bank_logits = clicks.of_bank(branches.hidden[()][:1])[0] if clicks else torch.empty(0)
        self.near = Neighbours({}, {}, {})
        guess = None
        if index:
            self.near = index.neighbours(branches.hidden[()][0])
            # A reply seldom holds a token that is neither common in the logs nor in its own chat.
            in_chat = torch.tensor([*{*branches.prompt, renderer.end}])
            guess = model.best_among(torch.cat([index.drafter.tokens, in_chat]))
        logged = {renderer.reply(text): _LOGGED * weight for text, weight in self.near.wide.items()}
        # Not a method, or a reference cycle would keep the turn's keys and values until the next garbage collection.
        drafts = partial(_drafts, index, logged | self.near.written, renderer.end)
        self._searches = Searches(branches, spellings, drafts, renderer.end, limit, guess)

    def rounds(
        self, count: int, wide: bool, approved: Sequence[str] | None, pool: Sequence[Candidate]
    ) -> list[list[ReplySource]]:
        """The sources to ask, cheapest first. A later round runs only while `pool` has fewer than `count` replies."""
        if approved is not None:
            return [[partial(self.approved, approved, max(_RETRIEVED, 2 * count))]]
        if self._clicks:
            endings: list[ReplySource] = [partial(self.forks, count - 1)] if self._typed and count > 1 else []
            return [[self.click_bank, self.greedy, *endings]]
        others: list[ReplySource] = [
            partial(self.forks, max(_FORKS, count)),
            partial(self.neighbours, max(_RETRIEVED, count)),
        ]
        if count > _FEW or (count > 1 and (wide or self._typed or not self.near.wide)):
            return [[self.greedy, *others]]
        # A logged reply is read in one pass, where a fork takes one for each token.
        return [[self.greedy], [lambda: self.neighbours(count - 1 if pool else 0, [c.text for c in pool])], others]

    def greedy(self) -> DecodeTask[list[Proposal]]:
        return self._written([(yield from self._searches.greedy(self._start))], is_greedy=True)

    def forks(self, count: int) -> DecodeTask[list[Proposal]]:
        """Replies that open otherwise than the greedy one."""
        return self._written((yield from self._searches.forks(self._start, count)))

    def neighbours(self, count: int, beside: Sequence[str] = ()) -> DecodeTask[list[Proposal]]:
        """The logged replies that followed similar chats, and that add most to those `beside` them."""
        found = yield from self._likeliest([self._expected(self._eligible(self.near.wide), count, beside)], count)
        return [Proposal(self._after_typed(text), reply) for text, reply in found.items()]

    def approved(self, texts: Sequence[str], count: int) -> DecodeTask[list[Proposal]]:
        """Proposes the approved replies that the logs expect, and the likeliest, each in its own letter case."""
        eligible = self._eligible(texts)
        found = yield from self._likeliest([self._expected(eligible, count), eligible], count)
        return [Proposal(text.strip(), reply, is_vetted=True) for text, reply in found.items()]

    def click_bank(self) -> DecodeTask[list[Proposal]]:
        """The replies that the click head rates highest. They need no pass of the model."""
        assert self._clicks
        yield from ()
        best = self._clicks.bank.best(self.bank_logits, self._is_eligible)
        return [Proposal(self._after_typed(text), logit=logit, is_vetted=True) for text, logit in best]

    def _is_eligible(self, text: str) -> bool:
        return text.casefold().startswith(self._typed.casefold()) and not self._guard.blocks(text)

    def _eligible(self, texts: Iterable[str]) -> list[str]:
        return list(filter(self._is_eligible, texts))

    def _after_typed(self, text: str) -> str:
        return self._typed + text[len(self._typed) :].rstrip() if self._typed else text.strip()

    def _written(self, replies: Iterable[Reply | None], is_greedy: bool = False) -> list[Proposal]:
        decode = self._renderer.decode
        return [Proposal(self._after_typed(decode(each.tokens)), each, is_greedy=is_greedy) for each in replies if each]

    def _expected(self, texts: list[str], count: int, beside: Sequence[str] = ()) -> list[str]:
        texts = [*beside, *(text for text in texts if text not in beside)]
        support = [self.near.agreement(text)[1] for text in texts]
        order = covering(texts, support, count + len(beside), 0 if beside else None)
        return [texts[index] for index in order[len(beside) :] if support[index]]

    def _likeliest(self, lists: list[list[str]], count: int) -> DecodeTask[dict[str, Reply]]:
        spelt = {self._renderer.reply(text): text for each in lists for text in each}
        wanted = [[tokens for tokens, text in spelt.items() if text in each] for each in map(set, lists)]
        found = yield from together([self._searches.likeliest(replies, count) for replies in wanted])
        return {spelt[reply.tokens]: reply for each in found for reply in each}
