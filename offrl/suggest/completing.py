"""The next few words of a reply that an agent is typing."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from offrl.data.text.words import spaced
from offrl.models.decoding.branches import Branches, DecodeTask, PathQuery
from offrl.models.tokens.prompt_format import Renderer
from offrl.models.tokens.tree import Ids
from offrl.suggest.request import READING
from offrl.suggest.searches import Reply, Spellings

MOST_TOKENS = 24
_READ_AHEAD = 128


@dataclass(frozen=True)
class Offer:
    """Text to add to what has been typed."""

    text: str
    chance: float


def best_offer(offers: Iterable[Offer], sure: float) -> Offer | None:
    """Taking one costs a key, and what it is expected to save must pay for reading it.

    A wrong one also loses the shorter one that was right, so its chance counts twice.
    """
    worthwhile = (offer for offer in offers if offer.chance >= sure and offer.chance * (len(offer.text) - 1) > READING)
    return max(worthwhile, key=lambda offer: offer.chance**2 * (len(offer.text) - 1), default=None)


def _starts_a_word(text: str) -> bool:
    """A sign may lie within an address or a number, which the guard must see whole."""
    first = text[:1]
    return first.isspace() or spaced(first) != first


class Completer:
    """Completes one reply, however often its typed text grows. No state is computed twice."""

    def __init__(
        self, branches: Branches, renderer: Renderer, spellings: Spellings, may_show: Callable[[str, int], bool]
    ) -> None:
        """`may_show` takes a whole text, and how much of it was typed."""
        self._branches = branches
        self._renderer = renderer
        self._spellings = spellings
        self._may_show = may_show
        self._rows: dict[Ids, Tensor] = {}

    def read(self, paths: Sequence[Ids]) -> DecodeTask[None]:
        """The probabilities of the token after each."""
        missing = [path for path in paths if path not in self._rows][:_READ_AHEAD]
        if missing:
            rows = yield PathQuery(self._branches, missing)
            self._rows |= zip(missing, rows.float().exp().cpu(), strict=True)

    def _spelt(self, reply: Reply) -> DecodeTask[tuple[Reply | None, float]]:
        """The likeliest tokens that spell what is pending, and the probability of all that do."""
        yield from self.read([reply.tokens])
        row = self._rows[reply.tokens]
        best = None
        total = 0.0
        covering = self._spellings.covering(reply.pending)
        if len(covering) and row[covering].max() > 0:
            best = _extended(reply, row, int(covering[row[covering].argmax()]))
            total = math.exp(reply.logprob) * float(row[covering].sum())
        within = self._spellings.within(reply.pending)
        if len(within) and math.exp(reply.logprob) * row[within].max() > total:  # it may be the start of a rare word
            token = int(within[row[within].argmax()])
            pending = reply.pending[len(self._spellings.texts[token]) :]
            other, more = yield from self._spelt(replace(_extended(reply, row, token), pending=pending))
            total += more
            best = max(filter(None, (best, other)), key=lambda each: each.logprob, default=None)
        return best, total

    def offer(self, typed: str, sure: float) -> DecodeTask[Offer | None]:
        """Finds the best completion of `typed`. It ends at a space, or with the reply."""
        reply: Reply | None = self._spellings.begun(typed)
        total = 1.0
        if reply and reply.pending:
            reply, total = yield from self._spelt(reply)
        if reply is None or not total:
            return None
        offers = []
        for _ in range(MOST_TOKENS):
            chance = min(1.0, math.exp(reply.logprob) / total)
            if chance < sure:
                break
            yield from self.read([reply.tokens])
            token = int(self._rows[reply.tokens].argmax())
            if token == self._renderer.end or _starts_a_word(self._spellings.texts[token]):
                text = self._renderer.decode(reply.tokens)
                if not text.startswith(typed) or "\ufffd" in text[len(typed) :] or not self._may_show(text, len(typed)):
                    break
                offers.append(Offer(text[len(typed) :], chance))
            if token == self._renderer.end:
                break
            reply = _extended(reply, self._rows[reply.tokens], token)
        return best_offer(offers, sure)


def _extended(reply: Reply, row: Tensor, token: int) -> Reply:
    return Reply((*reply.tokens, token), reply.logprob + math.log(max(1e-30, float(row[token]))))
