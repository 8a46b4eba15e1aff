"""BERTScore for candidates, in the hardware's precision, with close calls scored again in fp32."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

import torch

from offrl.data.dialogue import Candidate, Example
from offrl.models.hardware import Hardware
from offrl.models.sources import local_source
from offrl.rewards.bertscore import BertScore
from offrl.rewards.encoders import Encoder

_MARGIN = 0.02
"""How near the threshold a bf16 score must be for its click to be in doubt."""


def _rescored(
    examples: Sequence[Example], wanted: Callable[[Candidate], bool], metric: Callable[[], BertScore], rough: bool
) -> list[Example]:
    pairs = [(c.text, example.gold(c)) for example in examples for c in example.candidates if wanted(c)]
    scores = iter(metric()(pairs) if pairs else ())

    def scored(candidate: Candidate) -> Candidate:
        return replace(candidate, bertscore=next(scores), approximate=rough) if wanted(candidate) else candidate

    return [Example(example.dialogue, tuple(map(scored, example.candidates))) for example in examples]


class Scorer:
    """Gives candidates their BERTScore against the agent's reply."""

    def __init__(self, encoder: Encoder, hardware: Hardware) -> None:
        self._encoder = encoder
        self._hardware = hardware
        self.rough = hardware.dtype != torch.float32

    @cached_property
    def fast(self) -> BertScore:
        return self._load(self._hardware)

    @cached_property
    def _exact(self) -> BertScore:
        return self._load(replace(self._hardware, dtype=torch.float32))

    def _load(self, hardware: Hardware) -> BertScore:
        with ExitStack() as stack:
            return BertScore(replace(self._encoder, name=local_source(self._encoder.name, stack)), hardware)

    def score(self, examples: Sequence[Example]) -> list[Example]:
        return _rescored(examples, lambda _: True, lambda: self.fast, self.rough)

    def rescore(self, examples: Sequence[Example], threshold: float) -> list[Example]:
        def in_doubt(candidate: Candidate) -> bool:
            return candidate.approximate and abs((candidate.bertscore or 0) - threshold) < _MARGIN

        return _rescored(examples, in_doubt, lambda: self._exact, False)

    def score_clicks(self, examples: Sequence[Example], threshold: float) -> list[Example]:
        """Scores that are on the right side of `threshold`, whatever the precision."""
        return self.rescore(self.score(examples), threshold)

    def pairs(self, pairs: Sequence[tuple[str, str]], threshold: float) -> list[float]:
        """Scores (candidate, gold) texts, as `score_clicks` does examples."""
        scores = self.fast(pairs)
        if doubtful := [index for index, score in enumerate(scores) if self.rough and abs(score - threshold) < _MARGIN]:
            for index, score in zip(doubtful, self._exact([pairs[index] for index in doubtful]), strict=True):
                scores[index] = score
        return scores
