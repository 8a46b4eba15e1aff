"""Samples packed into trees of bounded size, with the indices that losses need."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from offrl.models.tokens.tree import Sample, Tree, grow, tree_size

SampleGroup = list[Sample]
"""The samples of one agent turn. They always share a pack, so a loss may compare them."""


def on_device(values: Any, device: torch.device | str) -> Tensor:
    """An array as a tensor. A plain copy to a GPU would first wait for all the work that is queued there."""
    return torch.as_tensor(values).to(device, non_blocking=True)


@dataclass(frozen=True)
class Pack:
    """The token trees of one forward pass."""

    groups: list[SampleGroup]
    samples: list[Sample]
    tree: Tree
    nodes: Tensor
    """[U] the nodes that predict a target."""
    state: Tensor
    """[T] each target's index into `nodes`. Targets are in the samples' order."""
    target: Tensor
    """[T] token ids."""
    sample: Tensor
    """[T] each target's sample."""

    @property
    def size(self) -> int:
        return len(self.tree)

    def per_token(self, values_of: Callable[[Any], Sequence[float]]) -> Tensor:
        """[T] from a function that gives a value for each token of a sample's reply."""
        return self._floats(list(chain.from_iterable(map(values_of, self.samples))))

    def _floats(self, values: list[float]) -> Tensor:
        return on_device(torch.tensor(values, dtype=torch.float32), self.sample.device)

    @property
    def rewards(self) -> Tensor:
        return self._floats([sample.reward for sample in self.samples])

    @property
    def first(self) -> Tensor:
        """[T] whether a target is the first of its sample."""
        return self.last.roll(1)

    @property
    def last(self) -> Tensor:
        """[T] whether a target is the last of its sample."""
        return torch.diff(self.sample, append=self.sample.new_full((1,), -1)) != 0

    def sample_sums(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.samples)).index_add(0, self.sample, values)

    def by_sample(self, values: Tensor) -> list[list[float]]:
        return [part.tolist() for part in values.detach().cpu().split([len(sample.reply) for sample in self.samples])]


def padded(sequences: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """[sequences, longest], with -1 after each one's end."""
    longest = max(map(len, sequences))
    return torch.tensor([[*ids, *[-1] * (longest - len(ids))] for ids in sequences], device=device)


def pack(groups: Sequence[SampleGroup], device: torch.device | str = "cpu") -> Pack:
    samples = list(chain.from_iterable(groups))
    tree = grow([sample.inputs for sample in samples], [len(sample.reply) for sample in samples])
    nodes, state = torch.tensor(list(chain.from_iterable(tree.tails))).unique(return_inverse=True)
    target = torch.tensor(list(chain.from_iterable(sample.reply for sample in samples)))
    sample = torch.repeat_interleave(torch.tensor([len(sample.reply) for sample in samples]))
    return Pack(list(groups), samples, tree, *(on_device(part, device) for part in (nodes, state, target, sample)))


def _pieces(groups: list[SampleGroup], budget: int) -> Iterator[tuple[list[SampleGroup], int]]:
    size = tree_size([sample.inputs for group in groups for sample in group])
    if size <= budget or len(groups) == 1:
        yield groups, size
    else:  # each half repeats the trunk that it needs
        yield from _pieces(groups[: len(groups) // 2], budget)
        yield from _pieces(groups[len(groups) // 2 :], budget)


def partition(dialogues: Sequence[list[SampleGroup]], budget: int) -> list[list[SampleGroup]]:
    """Groups, in order, in parts of at most `budget` nodes. A dialogue is split only if it is too big alone."""
    parts: list[list[SampleGroup]] = []
    used = 0
    for groups, size in chain.from_iterable(_pieces(groups, budget) for groups in dialogues if groups):
        if not parts or used + size > budget:
            parts.append([])
            used = 0
        parts[-1] += groups
        used += size
    return parts
