"""Choosing by predicted clicks, among a bank's replies and generated ones."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from offrl.corpus.dialogue import CLICK_LOGIT, GOLD, RANK_SCORE, Candidate, Example
from offrl.models.click_model import ClickModel, reply_logits
from offrl.models.hardware import Hardware, pack_weights
from offrl.models.language_model import LanguageModel
from offrl.models.metadata import ModelMetadata
from offrl.models.network import ForwardRequest, KeepStates, Network
from offrl.suggestion.choosing import OWN_CHANCES, covering, shared_by_wording, worth
from offrl.suggestion.wording import plainly
from offrl.tokens.tree import Sample

_CONSIDERED = 200
"""Of the bank's replies. The likeliest are mostly wordings of one thing, so a list must look far down."""


class BankChooser:
    """Makes a list from a turn's log-odds for each of the bank's replies."""

    def __init__(self, replies: Sequence[str], overlap: Tensor, aim: str) -> None:
        self._replies = replies
        self._overlap = overlap.numpy()
        self._aim = aim
        self._worths = torch.tensor([worth(text, 1.0, aim) for text in replies])
        self._exact = {text: place for place, text in enumerate(replies)}

    @cached_property
    def _plain(self) -> dict[str, int]:
        return {plainly(text): place for text, place in self._exact.items()}

    def place_of(self, text: str) -> int | None:
        return self._exact[text] if text in self._exact else self._plain.get(plainly(text))

    def best(self, logits: Tensor, may_show: Callable[[str], bool] = bool) -> Iterator[tuple[str, float]]:
        """The replies that are worth most, with their log-odds."""
        order = torch.argsort(logits.sigmoid() * self._worths, descending=True, stable=True).tolist()
        known = logits.tolist()
        return islice(((self._replies[i], known[i]) for i in order if may_show(self._replies[i])), _CONSIDERED)

    def ordered(self, pool: Sequence[Candidate], count: int) -> list[Candidate]:
        """Each has its CLICK_LOGIT. Of two with one wording, the earlier stays."""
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

    def listed(self, turn: int, logits: Tensor, generated: Sequence[Candidate], count: int) -> list[Candidate]:
        """Exactly `count`, for evaluation. A bank that has too few repeats its last."""
        banked = [Candidate(turn, 0, text, measures={CLICK_LOGIT: logit}) for text, logit in self.best(logits)]
        found = self.ordered([*banked, *generated], count)
        return found + [replace(found[-1], rank=rank) for rank in range(len(found), count)]


class ClickScorer:
    """A click model's calibrated log-odds, from the states that its language model has computed."""

    def __init__(self, model: ClickModel, aim: str | None = None) -> None:
        self._model = model
        self.chooser = BankChooser(model.replies, model.overlap, aim or model.aim)

    def of_bank(self, before: Tensor) -> Tensor:
        logits: Tensor = self._model.head.bank(before)
        return logits.cpu() + self._model.offsets[0]

    def of_reply(self, text: str, of_bank: Tensor, after: Tensor, logprob: float) -> float:
        """The bank has far more to go on, so it speaks for a reply that it holds."""
        place = self.chooser.place_of(text)
        if place is not None:
            return float(of_bank[place])
        terms = self._model.head.reply(after[None]).cpu()
        return float(reply_logits(terms, torch.tensor([logprob]))) + self._model.offsets[1]


class ClickRanker:
    """A click model over whole dialogues, as a job evaluates it."""

    def __init__(self, path: Path, hardware: Hardware) -> None:
        clicks = ClickModel.load(path, hardware.device)
        assert clicks
        model = LanguageModel.load(path, ModelMetadata.read(path).prompt_format, hardware)
        self._scorer = ClickScorer(clicks)
        self._renderer = model.renderer
        self._network = Network(model.lm, model.flat, KeepStates())
        if not model.flat:
            pack_weights(model.lm.base_model)

    def _samples(self, example: Example) -> list[Sample]:
        renderer = self._renderer
        contexts = renderer.contexts(example.dialogue.messages, example.dialogue.grounding)
        return [renderer.fitted(contexts[c.turn], c) for turn in example.generated() for c in turn]

    def _scored(self, examples: Sequence[Example]) -> Iterator[tuple[Tensor, Candidate]]:
        """Each generated candidate with its log-odds, after those of its turn's bank."""
        candidates = (candidate for example in examples for turn in example.generated() for candidate in turn)
        for pack, outputs in self._network.over(list(map(self._samples, examples)), ForwardRequest()):
            before, after = (outputs["hidden"][pack.state[place]] for place in (pack.first, pack.last))
            logprobs = pack.sample_sums(outputs["logprobs"]).tolist()
            for of_bank, state, logprob in zip(self._scorer.of_bank(before), after, logprobs, strict=True):
                reply = next(candidates)
                logit = self._scorer.of_reply(reply.text, of_bank, state, logprob)
                yield of_bank, replace(reply, measures=reply.measures | {CLICK_LOGIT: logit, RANK_SCORE: logit})

    def rank(self, examples: Sequence[Example]) -> list[Example]:
        return self._with(examples, lambda _, replies: replies)

    def choose(self, examples: Sequence[Example], count: int) -> list[Example]:
        """From the model's greedy replies to the lists that it would show."""

        def listed(of_bank: Tensor, replies: list[Candidate]) -> list[Candidate]:
            whole = (reply for reply in replies if reply.text.strip() and not reply.cut_off)
            written = [replace(reply, measures={CLICK_LOGIT: reply.measures[CLICK_LOGIT]}) for reply in whole]
            return self._scorer.chooser.listed(replies[0].turn, of_bank, written, count)

        return self._with(examples, listed)

    def _with(
        self, examples: Sequence[Example], change: Callable[[Tensor, list[Candidate]], list[Candidate]]
    ) -> list[Example]:
        scored = self._scored(examples)
        found = []
        for example in examples:
            candidates = []
            for turn in example.by_turn().values():
                gold = [candidate for candidate in turn if candidate.rank == GOLD]
                of_bank, replies = zip(*islice(scored, len(turn) - len(gold)), strict=True)
                candidates += [*gold, *change(of_bank[0], list(replies))]
            found.append(Example(example.dialogue, tuple(candidates)))
        return found
