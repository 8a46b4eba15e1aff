"""The searches that a request runs on its prompt: greedy replies, other openings, and given replies."""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from offrl.models.decoding.branches import Branches, DecodeTask, PathQuery, together
from offrl.models.tokens.prompt_format import Renderer
from offrl.models.tokens.tree import Ids

_NODE_COST = 0.08
"""Of one more node, as a share of a pass. A draft is worth checking if it is likelier than that to save a pass."""
_LOOKAHEAD = 4
_MOST_PATHS = 384
"""In one pass, since each gets a row as wide as the vocabulary."""
_IMPLAUSIBLE = 3.0
_LAST_CHARACTER = chr(0x10FFFF)
Drafts = Callable[[Ids, float, int], list[Ids]]
Guess = Callable[[list[Tensor]], list[int]]
"""From hidden states to the likely next tokens, without the whole output layer."""


@dataclass(frozen=True)
class Reply:
    """A reply's tokens, with their log-probability."""

    tokens: Ids
    logprob: float = 0.0
    pending: str = ""
    """Typed text that its next tokens must spell."""


class Spellings:
    """Finds the tokens that can continue what an agent has typed."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer

    @cached_property
    def texts(self) -> list[str]:
        return self._renderer.token_texts()

    @cached_property
    def _sorted(self) -> list[tuple[str, int]]:
        return sorted((text, token) for token, text in enumerate(self.texts) if text and "\ufffd" not in text)

    @cached_property
    def _tokens(self) -> Tensor:
        return torch.tensor([token for _, token in self._sorted])

    def _between(self, low: str, high: str) -> Tensor:
        return self._tokens[bisect_left(self._sorted, (low, -1)) : bisect_left(self._sorted, (high, -1))]

    def covering(self, pending: str) -> Tensor:
        """The tokens that begin with `pending`."""
        return self._between(pending, pending + _LAST_CHARACTER)

    def within(self, pending: str) -> Tensor:
        """The shorter tokens that `pending` begins with."""
        return torch.cat([self._between(pending[:size], pending[:size] + "\0") for size in range(len(pending))])

    def begun(self, typed: str) -> Reply:
        """A half-typed word splits into other tokens than the whole would, so the last word is spelt again."""
        tokens = self._renderer.encode(typed)
        kept = len(tokens)
        while kept and len(tokens) - kept < 4 and "\ufffd" not in (text := self.texts[tokens[kept - 1]]):
            kept -= 1
            if not text[:1].isalnum():
                break
        return Reply(tokens[:kept], pending="".join(self.texts[token] for token in tokens[kept:]))


@dataclass(frozen=True)
class Searches:
    """The searches for one request's replies, over one tree."""

    branches: Branches
    spellings: Spellings
    drafts: Drafts
    end: int
    limit: int
    guess: Guess | None

    def _choices(self, reply: Reply, count: int) -> DecodeTask[list[Reply]]:
        (row,) = yield PathQuery(self.branches, [reply.tokens])
        if reply.pending:
            allowed = torch.cat([self.spellings.covering(reply.pending), self.spellings.within(reply.pending)]).to(
                row.device
            )
            values, places = row[allowed].topk(min(count, len(allowed)))
            tokens = allowed[places]
        else:
            values, tokens = row.topk(min(count, len(row)))
        return [
            Reply((*reply.tokens, token), reply.logprob + value, self._left(reply.pending, token))
            for value, token in zip(values.tolist(), tokens.tolist(), strict=True)
            if value > -float("inf")
        ]

    def _left(self, pending: str, token: int) -> str:
        return pending[len(self.spellings.texts[token]) :] if pending else ""

    def _spelt(self, reply: Reply) -> DecodeTask[Reply | None]:
        while reply.pending:
            choices = yield from self._choices(reply, 1)
            if not choices:
                return None
            (reply,) = choices
        return reply

    def _is_open(self, path: Ids) -> bool:
        return path[-1:] != (self.end,) and len(path) < self.limit

    def _drafted(self, path: Ids) -> list[Ids]:
        return [path, *self.drafts(path, _NODE_COST * self.branches.crowd, self.limit)]

    def _guessed(self, path: Ids, guess: Guess) -> DecodeTask[list[Ids]]:
        """Every step of what is probably the greedy reply. The output layer, half of a small model, then runs once."""
        steps = []
        while self._is_open(path):
            paths = self._drafted(path)
            yield PathQuery(self.branches, [], unscored=paths)
            best = dict(zip(paths, guess([self.branches.hidden[each] for each in paths]), strict=True))
            while path in best:
                steps.append(path)
                path = (*path, best[path])
        return steps

    def greedy(self, start: Reply) -> DecodeTask[Reply | None]:
        """Drafts and guesses are checked against the whole vocabulary, so they change only how soon it ends."""
        reply = yield from self._spelt(start)
        if reply is None:
            return None
        path = reply.tokens
        logprob = reply.logprob
        guessed = (yield from self._guessed(path, self.guess)) if self.guess else []
        while self._is_open(path):
            paths = guessed or self._drafted(path)
            guessed = []
            values, tokens = (yield PathQuery(self.branches, paths)).max(1)
            best = dict(zip(paths, zip(values.tolist(), tokens.tolist(), strict=True), strict=True))
            while path in best:
                path, logprob = (*path, best[path][1]), logprob + best[path][0]
        return Reply(path, logprob)

    def forks(self, start: Reply, count: int) -> DecodeTask[list[Reply]]:
        """The greedy reply after each of the next likeliest tokens but the first."""
        choices = yield from self._choices(start, count + 1)
        if start.pending:  # few words that begin with what was typed make sense, so the other forks come after it
            choices = [choice for choice in choices if choice.logprob > choices[0].logprob - _IMPLAUSIBLE]
        if start.pending and choices and len(choices) <= count and (spelt := (yield from self._spelt(choices[0]))):
            choices += (yield from self._choices(spelt, count + 2 - len(choices)))[1:]
        found = yield from together([self.greedy(choice) for choice in choices[1:]])
        return [reply for reply in found if reply]

    def likeliest(self, replies: Sequence[Ids], count: int) -> DecodeTask[list[Reply]]:
        """Finds the `count` likeliest of `replies`. A prefix bounds what follows, so most are never read through."""
        children: dict[Ids, set[int]] = defaultdict(set)
        for reply in replies:
            for depth, token in enumerate(reply):
                children[reply[:depth]].add(token)
        known: dict[Ids, float] = {(): 0.0}
        depths = dict.fromkeys(replies, 0)
        ahead = _LOOKAHEAD if len(depths) > count else max(map(len, replies), default=0)
        while True:
            best = heapq.nlargest(count, depths, key=lambda reply: known[reply[: depths[reply]]])
            paths = {r[:depth] for r in best for depth in range(depths[r], min(len(r), depths[r] + ahead))}
            if not paths:
                return [Reply(reply, known[reply]) for reply in best]
            ordered = sorted(paths)[:_MOST_PATHS]
            rows = yield PathQuery(self.branches, ordered, 0)
            for path, row in zip(ordered, rows, strict=True):
                tokens = list(children[path])
                known |= {
                    (*path, t): known[path] + value for t, value in zip(tokens, row[tokens].tolist(), strict=True)
                }
            for reply in depths:
                while depths[reply] < len(reply) and reply[: depths[reply] + 1] in known:
                    depths[reply] += 1
