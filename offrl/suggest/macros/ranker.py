"""The chance that an agent picks each macro. A macro is known by its words and, once it has been picked, by its id."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from offrl.core.config.macros import Macro
from offrl.core.storage.stage import read_versioned, write_versioned
from offrl.data.dialogue import Message
from offrl.suggest.macros.features import BAGS, BUCKETS, SIGNS, Bag, TurnFeatures, macro_bag
from offrl.suggest.macros.templates import Fields

FILES = _ABOUT, _WEIGHTS = "ranker.json", "ranker.safetensors"
WIDTH = 64
HIDDEN = 256
DROPOUT = 0.3
WORD_DROPOUT = 0.5
FORGETTING = 0.2
"""The share of macros whose id is hidden in each training step, so that their words learn to stand alone."""


class MacroNetwork(nn.Module):
    """Scores a turn against each of its macros, and against the agent writing something else."""

    def __init__(self, known: int) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(BUCKETS, WIDTH, mode="sum", sparse=True)
        self.ids = nn.Embedding(known + 1, WIDTH, padding_idx=0)
        for table in (self.words, self.ids):
            nn.init.zeros_(table.weight)  # a word that was never seen then says nothing
        self.turn = nn.Sequential(
            nn.Dropout(DROPOUT),
            nn.Linear(BAGS * WIDTH, HIDDEN),
            nn.GELU(),
            nn.Dropout(DROPOUT),
            nn.Linear(HIDDEN, WIDTH + SIGNS + 1),
        )

    def _pooled(self, bags: Sequence[Bag]) -> Tensor:
        offsets = torch.tensor([0, *accumulate(map(len, bags))][:-1])
        sizes = torch.tensor([max(1, len(bag)) for bag in bags])
        pieces = torch.tensor(list(chain.from_iterable(bags)), dtype=torch.long)
        kept = nn.functional.dropout(torch.ones(len(pieces)), WORD_DROPOUT, self.training)
        pooled: Tensor = self.words(pieces, offsets, kept)
        return pooled / sizes[:, None].sqrt()

    def forward(
        self, turns: Sequence[TurnFeatures], offered: Sequence[list[int]], bags: list[Bag], ids: Tensor
    ) -> Tensor:
        """Logits [turns, 1 + most offered], with no macro first. `offered` indexes `bags` and `ids`."""
        if self.training:
            ids = ids * (torch.rand(len(ids)) > FORGETTING)
        macros = self._pooled(bags) + self.ids(ids)
        state = self.turn(self._pooled([bag for turn in turns for bag in turn.bags]).view(len(turns), -1))
        query, weights, other = state.split([WIDTH, SIGNS, 1], 1)
        places = nn.utils.rnn.pad_sequence([torch.tensor(each) for each in offered], True, -1)
        features = nn.utils.rnn.pad_sequence([torch.tensor(turn.features) for turn in turns], True)
        scores = (query @ macros.T).gather(1, places.clamp(min=0)) + (features * weights[:, None]).sum(2)
        return torch.cat([other, scores.masked_fill(places < 0, -torch.inf)], 1)


@dataclass(frozen=True)
class MacroRanker:
    """A trained network, with what else the logs showed of each macro."""

    network: MacroNetwork
    rows: dict[str, int]
    """For each macro that was picked, its row among the ids."""
    sources: dict[str, dict[str, str]]
    """For each macro, the name of the value that agents put at each placeholder."""

    def ids(self, macros: Sequence[Macro]) -> Tensor:
        return torch.tensor([self.rows.get(macro.name, 0) for macro in macros])

    @torch.no_grad()
    def chances(self, messages: Sequence[Message], fields: Fields, macros: Sequence[Macro]) -> list[float]:
        """What is left of 1 is the chance that the agent picks none."""
        turn = TurnFeatures.of(messages, fields, macros)
        logits = self.network([turn], [list(range(len(macros)))], list(map(macro_bag, macros)), self.ids(macros))
        return list(logits[0].softmax(0)[1:].tolist())

    def save(self, path: Path) -> None:
        save_file({name: value.half() for name, value in self.network.state_dict().items()}, path / _WEIGHTS)
        write_versioned(path, _ABOUT, {"rows": self.rows, "sources": self.sources})

    @classmethod
    def load(cls, path: Path) -> "MacroRanker":
        about = read_versioned(path, _ABOUT)
        network = MacroNetwork(len(about["rows"]))
        network.load_state_dict(load_file(path / _WEIGHTS))
        return cls(network.eval(), about["rows"], about["sources"])
