"""Scores and orders the bank's replies and generated ones by a click model's head."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from offrl.data.dialogue import CLICK_LOGIT, Candidate
from offrl.data.text.words import wording_key
from offrl.models.click_model import ClickModel, reply_logits
from offrl.suggest.calibration import OWN_CHANCES
from offrl.suggest.selecting import covering, filled_up, shared_by_wording, worth

_CONSIDERED = 200
"""Of the bank's replies. The likeliest are mostly wordings of one thing, so a list must look far down."""


class ClickBank:
    """Makes a list from a turn's log-odds for each of the bank's replies."""

    def __init__(self, replies: Sequence[str], overlap: Tensor, aim: str) -> None:
        self._replies = replies
        self._overlap = overlap.numpy()
        self._aim = aim
        self._worths = torch.tensor([worth(text, 1.0, aim) for text in replies])
        self._exact = {text: place for place, text in enumerate(replies)}

    @cached_property
    def _plain(self) -> dict[str, int]:
        return {wording_key(text): place for text, place in self._exact.items()}

    def place_of(self, text: str) -> int | None:
        return self._exact[text] if text in self._exact else self._plain.get(wording_key(text))

    def best(self, logits: Tensor, may_show: Callable[[str], bool] = bool) -> Iterator[tuple[str, float]]:
        """The replies that are worth most, with their log-odds."""
        order = torch.argsort(logits.sigmoid() * self._worths, descending=True, stable=True).tolist()
        known = logits.tolist()
        return islice(((self._replies[i], known[i]) for i in order if may_show(self._replies[i])), _CONSIDERED)

    def ordered(self, pool: Sequence[Candidate], count: int) -> list[Candidate]:
        """Orders replies by their CLICK_LOGIT and overlap. Of two with one wording, the earlier stays."""
        by_place = {self.place_of(reply.text): reply for reply in reversed(pool)}
        places = {reply.text: self.place_of(reply.text) for reply in pool}
        pool = [reply for reply in pool if places[reply.text] is None or by_place[places[reply.text]] is reply]
        pool = list({reply.text: reply for reply in pool}.values())

        def shared(shown: str, other: str) -> float:
            if places[shown] is None or places[other] is None:
                return shared_by_wording(shown, other)
            return float(self._overlap[places[shown], places[other]])

        worths = [worth(reply.text, OWN_CHANCES.chance(reply.measures), self._aim) for reply in pool]
        chosen = covering([reply.text for reply in pool], worths, count, None, shared)
        return [replace(pool[index], rank=rank) for rank, index in enumerate(chosen)]

    def listed(self, turn: int, logits: Tensor, count: int) -> list[Candidate]:
        """Lists exactly `count` of the bank's replies."""
        banked = [Candidate(turn, 0, text, measures={CLICK_LOGIT: logit}) for text, logit in self.best(logits)]
        return filled_up(self.ordered(banked, count), count)


class ClickScorer:
    """A click model's calibrated log-odds, from the states that its language model has computed."""

    def __init__(self, model: ClickModel, aim: str | None = None) -> None:
        self._model = model
        self.bank = ClickBank(model.replies, model.overlap, aim or model.aim)

    def of_bank(self, before: Tensor) -> Tensor:
        logits: Tensor = self._model.head.bank(before)
        return logits.cpu() + self._model.offsets[0]

    def of_reply(self, text: str, of_bank: Tensor, after: Tensor, logprob: float) -> float:
        """The bank has far more to go on, so it speaks for a reply that it holds."""
        place = self.bank.place_of(text)
        if place is not None:
            return float(of_bank[place])
        terms = self._model.head.reply(after[None]).cpu()
        return float(reply_logits(terms, torch.tensor([logprob]))) + self._model.offsets[1]
