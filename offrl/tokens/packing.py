"""Rows packed into trees of bounded size, with the indices that losses need."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from offrl.tokens.tree import Row, Tree, grow

Turn = list[Row]
"""The rows of one agent turn. They always share a pack, so a loss may compare them."""


@dataclass(frozen=True)
class Pack:
    turns: list[Turn]
    rows: list[Row]
    tree: Tree
    nodes: Tensor
    """[U] the nodes that predict a target."""
    state: Tensor
    """[T] each target's index into `nodes`. Targets are in row order."""
    target: Tensor
    """[T] token ids."""
    row: Tensor
    """[T] each target's row."""

    @property
    def size(self) -> int:
        return len(self.tree)

    def per_token(self, name: str) -> Tensor:
        return self._floats(list(chain.from_iterable(row.per_token[name] for row in self.rows)))

    def _floats(self, values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.row.device)

    @property
    def rewards(self) -> Tensor:
        return self._floats([row.reward for row in self.rows])

    @property
    def last(self) -> Tensor:
        """[T] whether a target is the last of its row."""
        return torch.diff(self.row, append=self.row.new_tensor([-1])) != 0

    def row_sums(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.rows)).index_add(0, self.row, values)

    def by_row(self, values: Tensor) -> list[list[float]]:
        return [part.tolist() for part in values.detach().cpu().split([len(row.reply) for row in self.rows])]


def padded(sequences: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """[sequences, longest], with -1 after each one's end."""
    longest = max(map(len, sequences))
    return torch.tensor([[*ids, *[-1] * (longest - len(ids))] for ids in sequences], device=device)


def _tree(turns: Sequence[Turn]) -> Tree:
    rows = list(chain.from_iterable(turns))
    return grow([row.inputs for row in rows], [len(row.reply) for row in rows])


def pack(turns: Sequence[Turn], device: torch.device | str = "cpu") -> Pack:
    rows, tree = list(chain.from_iterable(turns)), _tree(turns)
    nodes, state = torch.tensor(list(chain.from_iterable(tree.tails))).unique(return_inverse=True)
    target = torch.tensor(list(chain.from_iterable(row.reply for row in rows)))
    row = torch.repeat_interleave(torch.tensor([len(row.reply) for row in rows]))
    return Pack(list(turns), rows, tree, nodes.to(device), state.to(device), target.to(device), row.to(device))


def _pieces(turns: list[Turn], budget: int) -> Iterator[tuple[list[Turn], int]]:
    size = len(_tree(turns))
    if size <= budget or len(turns) == 1:
        yield turns, size
    else:  # each half repeats the trunk that it needs
        yield from _pieces(turns[: len(turns) // 2], budget)
        yield from _pieces(turns[len(turns) // 2 :], budget)


def partition(dialogues: Sequence[list[Turn]], budget: int) -> list[list[Turn]]:
    """Turns, in order, grouped to at most `budget` nodes. A dialogue is split only if it is too big alone."""
    groups: list[list[Turn]] = []
    used = 0
    for turns, size in chain.from_iterable(_pieces(turns, budget) for turns in dialogues if turns):
        if not groups or used + size > budget:
            groups.append([])
            used = 0
        groups[-1] += turns
        used += size
    return groups
