"""Any trained model as a ranker of given candidates."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from offrl.corpus.dialogue import RANK_SCORE, Example
from offrl.models.critic import Critic
from offrl.models.hardware import Hardware, pack_weights
from offrl.models.language_model import LanguageModel
from offrl.models.metadata import ModelMetadata
from offrl.models.network import ForwardRequest, Network
from offrl.tokens.tree import Sample


class Ranker:
    """A language model scores a reply by its log-probability, and a critic by its value before the end marker."""

    def __init__(self, path: Path, hardware: Hardware) -> None:
        metadata = ModelMetadata.read(path)
        critic = Critic.load(path, metadata.prompt_format, hardware) if metadata.guide else None
        model = critic.model if critic else LanguageModel.load(path, metadata.prompt_format, hardware)
        self._guide = metadata.guide
        self._renderer = model.renderer
        self._network = Network(model.lm, model.flat, critic.heads if critic else None)
        if not model.flat:
            pack_weights(model.lm)

    def scores(self, dialogues: Sequence[Sequence[Sample]]) -> list[float]:
        scores: list[float] = []
        for pack, outputs in self._network.over(dialogues, ForwardRequest(logprobs=self._guide is None)):
            if self._guide is None:
                scores += pack.sample_sums(outputs["logprobs"]).tolist()
            else:
                scores += (outputs["values"] if self._guide.rank_by == "v" else outputs["q"].amin(0))[
                    pack.last
                ].tolist()
        return scores

    def _samples(self, example: Example) -> list[Sample | None]:
        renderer = self._renderer
        contexts = renderer.contexts(example.dialogue.messages, example.dialogue.grounding)
        return [
            renderer.sample(renderer.prompt(contexts[c.turn]), renderer.reply(c.text, c.tokens))
            for c in example.candidates
        ]

    def rank(self, examples: Sequence[Example]) -> list[Example]:
        samples = [self._samples(example) for example in examples]
        scores = iter(self.scores([list(filter(None, found)) for found in samples]))
        ranked = []
        for example, found in zip(examples, samples, strict=True):
            pairs = zip(example.candidates, (next(scores) if sample else -torch.inf for sample in found), strict=True)
            ranked.append(
                Example(example.dialogue, tuple(replace(c, measures=c.measures | {RANK_SCORE: s}) for c, s in pairs))
            )
        return ranked
