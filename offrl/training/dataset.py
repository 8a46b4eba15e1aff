"""Which dialogues make up each step. The order depends on the seed and the epoch, never on the workers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from offrl.core.batching import batches
from offrl.data.dialogue import Example

if TYPE_CHECKING:
    from offrl.data.shards import Shard

_OPEN_SHARDS = 64
"""Dialogues are mixed within this many shards at a time, which bounds a worker's memory."""

DialogueIndex = tuple[int, int]
"""A shard's index, and a dialogue's index within it."""


@dataclass(frozen=True)
class Dataset:
    """Dialogues in shards, which are made into samples when they are asked for."""

    sizes: list[int]
    get: Callable[[int, int], Any]
    """What the dialogue at an index was rendered to: for training, its groups of samples."""
    passes: int = 1

    @classmethod
    def of_shards(cls, shards: Sequence["Shard"], render: Callable[[Example], Any]) -> "Dataset":
        read = lru_cache(_OPEN_SHARDS)(lambda index: shards[index].read())
        return cls([shard.size for shard in shards], lambda shard, index: render(read(shard)[index]))

    @classmethod
    def in_memory(cls, dialogues: Sequence[list[Any]], passes: int = 1) -> "Dataset":
        return cls([len(dialogues)], lambda _, index: dialogues[index], passes)

    def plus(self, other: "Dataset") -> "Dataset":
        own = len(self.sizes)

        def get(shard: int, index: int) -> Any:
            return self.get(shard, index) if shard < own else other.get(shard - own, index)

        return Dataset(self.sizes + other.sizes, get)

    def indices(self, shards: Sequence[int] | None = None) -> Iterator[DialogueIndex]:
        return ((s, i) for s in (range(len(self.sizes)) if shards is None else shards) for i in range(self.sizes[s]))

    def shuffled(self, *seed: int) -> Iterator[DialogueIndex]:
        random = np.random.default_rng(seed)
        order = random.permutation(len(self.sizes)).tolist()
        for start in range(0, len(order), _OPEN_SHARDS):
            window = list(self.indices(order[start : start + _OPEN_SHARDS]))
            yield from (window[index] for index in random.permutation(len(window)))

    def length(self, batch: int) -> int:
        return self.passes * -(-sum(self.sizes) // batch)

    def steps(self, batch: int, seed: int, epoch: int) -> Iterator[list[DialogueIndex]]:
        for repeat in range(self.passes):
            yield from batches(self.shuffled(seed, epoch, repeat), batch)
