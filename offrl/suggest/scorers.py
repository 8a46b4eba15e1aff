"""Scores given replies with any trained model. A job measures, and `--ranker` serves, through this one interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from safetensors.torch import load_file
from torch import nn

from offrl.data.dialogue import CHANCE, CLICK_LOGIT, RANK_SCORE, VALUE_AFTER, VALUE_BEFORE, Candidate, Example
from offrl.models.click_model import ClickModel
from offrl.models.critic import Critic
from offrl.models.hardware import Hardware
from offrl.models.language_model import LanguageModel
from offrl.models.metadata import CLICK_HEAD, CRITIC, LOG_PROBABILITY, SELECTOR, VALUE, ModelMetadata, scorer_of
from offrl.models.network import ForwardRequest, KeepStates, Network, Outputs
from offrl.models.outcome_words import OutcomeWords
from offrl.models.packed_weights import pack_weights
from offrl.models.tokens.packing import Pack
from offrl.models.tokens.tree import Sample
from offrl.models.value_model import VALUE_HEAD, OutcomeHead, values_around
from offrl.suggest.calibration import OWN_CHANCES
from offrl.suggest.click_head import ClickScorer
from offrl.training.selector.selector import Selector

Measures = dict[str, float]


class ReplyScorer(Protocol):
    """Gives each candidate a RANK_SCORE, and a CHANCE if the scorer is calibrated."""

    def rank(self, examples: Sequence[Example]) -> list[Example]: ...


class _TreeScorer(ABC):
    """Reads all the candidates of a dialogue in one pass of a language model."""

    logprobs = True

    def __init__(self, path: Path, hardware: Hardware) -> None:
        self._metadata = ModelMetadata.read(path)
        model, head = self._load(path, hardware)
        self._renderer = model.renderer
        self._network = Network(model.lm, model.flat, head)
        if not model.flat:
            pack_weights(model.lm.base_model)

    def _load(self, path: Path, hardware: Hardware) -> tuple[LanguageModel, nn.Module | None]:
        return LanguageModel.load(path, self._metadata.prompt_format, hardware), None

    def _samples(self, example: Example) -> Sequence[Sample | None]:
        """One for each candidate, or None for one that cannot be scored."""
        contexts = self._renderer.contexts(example.dialogue.messages, example.dialogue.grounding)
        return [self._renderer.fitted(contexts[candidate.turn], candidate) for candidate in example.candidates]

    @abstractmethod
    def _measures(self, pack: Pack, outputs: Outputs, candidates: Iterator[Candidate]) -> list[Measures]: ...

    def rank(self, examples: Sequence[Example]) -> list[Example]:
        samples = list(map(self._samples, examples))
        read = (
            c for e, own in zip(examples, samples, strict=True) for c, s in zip(e.candidates, own, strict=True) if s
        )
        passes = self._network.over(
            [list(filter(None, own)) for own in samples], ForwardRequest(logprobs=self.logprobs)
        )
        measures = (each for pack, outputs in passes for each in self._measures(pack, outputs, read))
        ranked = []
        for example, own in zip(examples, samples, strict=True):
            found = (next(measures) if sample else {RANK_SCORE: -torch.inf} for sample in own)
            pairs = zip(example.candidates, found, strict=True)
            ranked.append(Example(example.dialogue, tuple(replace(c, measures=c.measures | m) for c, m in pairs)))
        return ranked


class LogProbabilityScorer(_TreeScorer):
    """Scores a reply by its log-probability. One that is too long to read whole comes last."""

    def _samples(self, example: Example) -> Sequence[Sample | None]:
        renderer = self._renderer
        contexts = renderer.contexts(example.dialogue.messages, example.dialogue.grounding)
        return [
            renderer.sample(renderer.prompt(contexts[c.turn]), renderer.reply(c.text, c.tokens))
            for c in example.candidates
        ]

    def _measures(self, pack: Pack, outputs: Outputs, candidates: Iterator[Candidate]) -> list[Measures]:
        return [{RANK_SCORE: score} for score in pack.sample_sums(outputs["logprobs"]).tolist()]


class CriticScorer(LogProbabilityScorer):
    """Scores a reply by ILQL's value before the end marker, which a blend adds to the policy's log-probability."""

    logprobs = False

    def __init__(self, path: Path, hardware: Hardware) -> None:
        super().__init__(path, hardware)
        assert self._metadata.guide
        self._guide = self._metadata.guide
        self._policy = LogProbabilityScorer(path, hardware) if self._guide.rank_by == "blend" else None

    def rank(self, examples: Sequence[Example]) -> list[Example]:
        valued = super().rank(examples)
        return list(map(self._blended, valued, self._policy.rank(examples))) if self._policy else valued

    def _blended(self, valued: Example, likely: Example) -> Example:
        weight = self._guide.value_weight or 0.0
        replies = []
        for value, reply in zip((c.measures[RANK_SCORE] for c in valued.candidates), likely.candidates, strict=True):
            score = reply.measures[RANK_SCORE] + (weight * value if weight else 0.0)
            replies.append(replace(reply, measures=reply.measures | {RANK_SCORE: score}))
        return Example(valued.dialogue, tuple(replies))

    def _load(self, path: Path, hardware: Hardware) -> tuple[LanguageModel, nn.Module | None]:
        critic = Critic.load(path, self._metadata.prompt_format, hardware)
        return critic.model, critic.heads

    def _measures(self, pack: Pack, outputs: Outputs, candidates: Iterator[Candidate]) -> list[Measures]:
        values = outputs["q"].amin(0) if self._guide.rank_by == "q" else outputs["values"]
        return [{RANK_SCORE: score} for score in values[pack.last].tolist()]


class ValueScorer(_TreeScorer):
    """Estimates the outcome, from 0 to 1, just before a reply and just after it."""

    logprobs = False

    def _load(self, path: Path, hardware: Hardware) -> tuple[LanguageModel, nn.Module | None]:
        model, _ = super()._load(path, hardware)
        self._words = OutcomeWords.load(path / VALUE)
        head = OutcomeHead(model.hidden_size)
        head.load_state_dict(load_file(path / VALUE / VALUE_HEAD))
        return model, head.to(hardware.device, hardware.dtype)

    def _measures(self, pack: Pack, outputs: Outputs, candidates: Iterator[Candidate]) -> list[Measures]:
        logits = torch.stack(values_around(pack, outputs["values"]), 1).tolist()
        return [{VALUE_BEFORE: before, VALUE_AFTER: after} for before, after in logits]

    def rank(self, examples: Sequence[Example]) -> list[Example]:
        return list(map(self._as_chances, super().rank(examples)))

    def _as_chances(self, example: Example) -> Example:
        """Adds the words' log-odds to the head's."""
        replies = example.candidates
        by_words = self._words.logits(example.dialogue, replies) if self._words else [(0.0, 0.0)] * len(replies)
        valued = []
        for reply, given in zip(replies, by_words, strict=True):
            logits = torch.tensor([reply.measures[VALUE_BEFORE], reply.measures[VALUE_AFTER]]) + torch.tensor(given)
            before, after = logits.sigmoid().tolist()
            found = {VALUE_BEFORE: before, VALUE_AFTER: after, RANK_SCORE: after, CHANCE: after}
            valued.append(replace(reply, measures=reply.measures | found))
        return Example(example.dialogue, tuple(valued))


class ClickHeadScorer(_TreeScorer):
    """Scores a reply by a click model's log-odds of a click."""

    def _load(self, path: Path, hardware: Hardware) -> tuple[LanguageModel, nn.Module | None]:
        self._head = ClickScorer(ClickModel.load(path, hardware.device))
        return super()._load(path, hardware)[0], KeepStates()

    def _measures(self, pack: Pack, outputs: Outputs, candidates: Iterator[Candidate]) -> list[Measures]:
        before, after = (outputs["hidden"][pack.state[place]] for place in (pack.first, pack.last))
        rows = zip(self._head.of_bank(before), after, pack.sample_sums(outputs["logprobs"]).tolist(), strict=True)
        logits = [self._head.of_reply(next(candidates).text, *row) for row in rows]
        return [{CLICK_LOGIT: x, RANK_SCORE: x, CHANCE: OWN_CHANCES.chance({CLICK_LOGIT: x})} for x in logits]


_SCORERS: dict[str, Callable[[Path, Hardware], ReplyScorer]] = {
    LOG_PROBABILITY: LogProbabilityScorer,
    CRITIC: CriticScorer,
    CLICK_HEAD: ClickHeadScorer,
    VALUE: ValueScorer,
    SELECTOR: Selector,
}


def open_scorer(path: Path, hardware: Hardware) -> ReplyScorer:
    """Loads the scorer that a model's metadata names."""
    return _SCORERS[scorer_of(path)](path, hardware)
