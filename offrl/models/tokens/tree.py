"""The token tree: a trie of sequences, stored in pre-order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Sample:
    """One training sequence. Only the reply's tokens are targets."""

    prompt: Ids
    reply: Ids
    reward: float = 0.0

    @property
    def inputs(self) -> Ids:
        return self.prompt + self.reply[:-1]


@dataclass(frozen=True, eq=False)
class Tree:
    """Node j is visible to node i when j <= i < ends[j]. A node's position is its depth."""

    tokens: NDArray[np.int64]
    depths: NDArray[np.int64]
    ends: NDArray[np.int64]
    tails: list[list[int]]
    """For each sequence, in the order given, its last nodes."""

    def __len__(self) -> int:
        return len(self.tokens)

    def path(self, node: int) -> NDArray[np.int64]:
        """The nodes from the root down to `node`."""
        return np.flatnonzero(self.ends[: node + 1] > node)

    def ancestors(self, nodes: NDArray[np.int64], depths: NDArray[np.int64]) -> NDArray[np.int64]:
        """Each node's ancestor at a depth, which is the last node up to it that has that depth."""
        order = np.argsort(self.depths, kind="stable")
        keys = self.depths[order] * len(self) + order
        return order[np.searchsorted(keys, depths * len(self) + nodes, "right") - 1]


def shared_length(left: Ids, right: Ids) -> int:
    """The length of the common prefix, by bisection so that the comparisons run in C."""
    low = 0
    high = min(len(left), len(right))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if left[low:middle] == right[low:middle] else (low, middle - 1)
    return low


def tree_size(sequences: Sequence[Ids]) -> int:
    """The number of nodes that `grow` would make."""
    ordered = sorted(sequences)
    return sum(map(len, ordered)) - sum(map(shared_length, ordered, ordered[1:]))


def grow(sequences: Sequence[Ids], tails: Sequence[int] | None = None) -> Tree:
    """Builds the tree of `sequences`. `tails` says how many last nodes to record for each; one by default."""
    tokens: list[int] = []
    depths: list[int] = []
    ends: list[int] = []
    recorded: list[list[int]] = [[] for _ in sequences]
    path: list[int] = []
    previous: Ids = ()
    # Sorted order is pre-order: each sequence branches off the one before it.
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        for node in path[shared:]:
            ends[node] = len(tokens)
        path[shared:] = range(len(tokens), len(tokens) + len(sequence) - shared)
        tokens += sequence[shared:]
        depths += range(shared, len(sequence))
        ends += [0] * (len(sequence) - shared)
        recorded[index] = path[len(path) - (tails[index] if tails else 1) :]
        previous = sequence
    for node in path:
        ends[node] = len(tokens)
    return Tree(np.array(tokens, np.int64), np.array(depths, np.int64), np.array(ends, np.int64), recorded)
