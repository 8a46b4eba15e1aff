"""A trained selector, ready to score replies."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from offrl.data.dialogue import CHANCE, RANK_SCORE, Example, Message
from offrl.models.cross_encoder import CrossEncoder
from offrl.models.hardware import Hardware
from offrl.models.memory import in_batches, pack_budget
from offrl.models.metadata import SelectorMetadata
from offrl.models.packed_weights import pack_weights
from offrl.models.tokens.pairs import Pair, Window
from offrl.models.tokens.truncation import Strategy
from offrl.training.selector.groups import CUT, READ, WHOLE

_REMEMBERED = 30_000


class Selector:
    """A trained cross-encoder, which scores replies."""

    def __init__(self, path: Path, hardware: Hardware) -> None:
        self.metadata = SelectorMetadata.read(path)
        self._model = CrossEncoder(path, self.metadata.strategy.length, trained=True).to(hardware.device).eval()
        pack_weights(self._model.encoder.to(hardware.dtype))
        self._budget = pack_budget(self._model.encoder)
        self._vectors: dict[Window, Tensor] = {}
        """Strategies that share this model have many windows in common."""

    @torch.inference_mode()
    def _logits(self, pairs: Sequence[Pair], strategy: Strategy) -> Tensor:
        if not pairs:
            return torch.empty(0)
        if len(self._vectors) > _REMEMBERED:
            self._vectors.clear()
        windows = [window for pair in pairs for window in pair.windows]
        new = [window for window in dict.fromkeys(windows) if window not in self._vectors]
        lengths = [len(ids) for ids, _ in new]
        found = in_batches(lambda batch: list(self._model.vectors(batch).float().clone()), new, lengths, self._budget)
        self._vectors.update(zip(new, found, strict=True))
        vectors = torch.stack([self._vectors[window] for window in windows])
        logits: Tensor = self._model.head(vectors, [len(pair.windows) for pair in pairs], strategy)
        return logits - self.metadata.offset

    def chances(self, asks: Sequence[tuple[Sequence[Message], int, str]]) -> list[float]:
        """The chance of a click for each chat, turn and reply. This is also the learned reward."""
        strategy = self.metadata.strategy
        render = self._model.renderer.pairs
        pairs = [pair for messages, turn, text in asks for pair in render(strategy, messages, turn, [text.strip()])]
        return self._logits(pairs, strategy).sigmoid().tolist()

    def rank(self, examples: Sequence[Example], strategy: Strategy | None = None) -> list[Example]:
        strategy = strategy or self.metadata.strategy
        render = self._model.renderer.pairs
        groups = [(e.dialogue, turn, found) for e in examples for turn, found in e.by_turn().items()]
        pairs = [p for d, t, found in groups for p in render(strategy, d.messages, t, [c.text.strip() for c in found])]
        logits = self._logits(pairs, strategy)
        measures = (
            {RANK_SCORE: logit, CHANCE: chance, READ: pair.size, WHOLE: pair.whole, CUT: float(pair.cut)}
            for pair, logit, chance in zip(pairs, logits.tolist(), logits.sigmoid().tolist(), strict=True)
        )
        return [
            Example(
                e.dialogue,
                tuple(replace(c, measures=c.measures | next(measures)) for turn in e.by_turn().values() for c in turn),
            )
            for e in examples
        ]
