"""A model's state for every live hypothesis, on a token tree or on flat rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from offrl.models.attention import AttentionRule, TreeAttention, additive, run_trunk
from offrl.models.network import flat_forward, stock_logits
from offrl.tokens.tree import Ids, Tree, grow

_GROUP_PROMPTS = 12
_GROUP_SLACK = 32
_FLAT_ROWS = 8


class Cursor(Protocol):
    """The hypotheses being decoded, and their cached keys and values."""

    hidden: Tensor
    """[M, D] at each hypothesis's last token."""

    def logits(self) -> Tensor: ...

    def advance(self, parents: Tensor, tokens: Tensor) -> None: ...


def _groups(tree: Tree) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Groups neighbours that share most nodes: each prompt's group, each group's nodes, and who sees which."""
    paths = [tree.path(tail[0]) for tail in tree.tails]
    room = max(map(len, paths)) + _GROUP_SLACK
    group_of: list[int] = []
    unions: list[np.ndarray] = []
    for path in paths:
        full = not unions or group_of[-_GROUP_PROMPTS:].count(len(unions) - 1) == _GROUP_PROMPTS
        if full or len(merged := np.union1d(unions[-1], path)) > room:
            unions.append(path)
        else:
            unions[-1] = merged
        group_of.append(len(unions) - 1)
    width = max(map(len, unions))
    nodes = np.stack([np.pad(union, (0, width - len(union)), constant_values=-1) for union in unions])
    visible = np.stack([np.isin(nodes[group], path) for group, path in zip(group_of, paths, strict=True)])
    return group_of, nodes.clip(0), visible


@dataclass(frozen=True)
class Prefill:
    """The prompts, run once as one tree. G groups hold C cached tokens each."""

    hidden: Tensor
    lengths: Tensor
    group_of: Tensor
    mask: Tensor
    """[prompts, C], additive."""
    depths: Tensor
    """[G, C] the position of each cached token."""
    cache: dict[int, tuple[Tensor, Tensor]]
    """Each layer's keys and values [G, heads, C, head size]."""

    @classmethod
    def run(cls, lm: Any, prompts: Sequence[Ids]) -> "Prefill":
        tree = grow(prompts)
        attention = TreeAttention(tree, lm.device)
        cache = {}
        group_of, nodes, visible, last, tokens, depths = (
            torch.as_tensor(part, device=lm.device)
            for part in (*_groups(tree), [tail[0] for tail in tree.tails], tree.tokens, tree.depths)
        )

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
            keys, values = (part.to(value.dtype)[nodes].transpose(1, 2).contiguous() for part in (key, value))
            cache[layer] = keys, values
            return attention(layer, query, key, value, rule)

        hidden = run_trunk(lm.base_model, tokens, depths, attend)[last]
        return cls(hidden, depths[last] + 1, group_of, additive(visible), depths[nodes], cache)


class TreeCursor:
    """A hypothesis attends to its prompt's part of the shared cache, and to the slots that its own tokens fill.

    Reordering or dropping beams moves only those slot numbers.
    """

    def __init__(self, lm: Any, prefill: Prefill, slots: int) -> None:
        self._lm = lm
        self._prefill = prefill
        self.hidden = prefill.hidden
        self._cache = prefill.cache
        self._slots = slots
        self._used = 0
        self._own: dict[int, tuple[Tensor, Tensor]] = {}
        self._owner = torch.arange(len(prefill.lengths), device=lm.device)
        self._paths = self._owner.new_empty(len(self._owner), 0)
        self._held = prefill.group_of.unique()

    def logits(self) -> Tensor:
        return stock_logits(self._lm, self.hidden)

    def _arrange(self) -> None:
        """Seat the hypotheses in a grid with one row for each group."""
        groups, row, counts = self._prefill.group_of[self._owner].unique_consecutive(
            return_inverse=True, return_counts=True
        )
        if 3 * len(groups) <= 2 * len(self._held):  # reading finished groups' keys now costs more than a copy
            kept = torch.searchsorted(self._held, groups)
            self._held = groups
            self._cache = {layer: (keys[kept], values[kept]) for layer, (keys, values) in self._cache.items()}
        self._column = torch.arange(len(row), device=row.device) - (counts.cumsum(0) - counts)[row]
        self._row = torch.searchsorted(self._held, groups)[row]
        self._width = int(counts.max())
        self._mask = self._prefill.mask[self._owner][:, None, None]

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        moved = len(parents) != len(self._owner) or not self._used
        self._owner = self._owner[parents]
        if moved:
            self._arrange()
        positions = self._prefill.lengths[self._owner] + self._paths.shape[1]
        new = torch.arange(self._used, self._used + len(tokens), device=tokens.device)
        self._paths = torch.cat([self._paths[parents], new[:, None]], 1)
        self._positions = positions
        self.hidden = run_trunk(self._lm.base_model, tokens, positions, self._attend)
        self._used += len(tokens)

    def _seated(self, rows: Tensor) -> Tensor:
        """[M, heads, sharers, X] to [G, heads, seats × sharers, X]. Sharers are the query heads of one key head."""
        grid = rows.new_zeros(len(self._held), rows.shape[1], self._width, *rows.shape[2:])
        grid[self._row, :, self._column] = rows
        return grid.flatten(2, 3)

    def _unseated(self, grid: Tensor) -> Tensor:
        return grid.unflatten(2, (self._width, -1))[self._row, :, self._column]

    def _masks(self, rule: AttentionRule) -> tuple[Tensor, Tensor | float]:
        """Over the prompt's tokens, and over the hypothesis's own."""
        if not rule.window:
            return self._mask, 0.0
        depths = self._prefill.depths[self._prefill.group_of[self._owner]]
        back = torch.arange(self._paths.shape[1] - 1, -1, -1, device=depths.device)
        on_prompt = rule.within_window(self._mask, lambda: (self._positions[:, None] - depths)[:, None, None])
        return on_prompt, additive(back < rule.window)

    def _attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        count, heads, size = key.shape
        if layer not in self._own:
            self._own[layer] = value.new_empty(self._slots, heads, size), value.new_empty(self._slots, *value.shape[1:])
        # Gathered a head at a time, so that the products below need no second copy.
        index = (self._paths[:, None] * heads + torch.arange(heads, device=key.device)[:, None]).flatten()
        own = []
        for store, new in zip(self._own[layer], (key, value), strict=True):
            store[self._used : self._used + count] = new
            own.append(store.flatten(0, 1).index_select(0, index).view(count, heads, -1, new.shape[2]))
        keys, values = self._cache[layer]
        query = (query * rule.scale).to(value.dtype).reshape(count, heads, -1, size)
        scores = [self._unseated(self._seated(query) @ keys.mT), (query @ own[0].mT).float()]
        masks = self._masks(rule)
        scores = [rule.capped(scores[0]) + masks[0], rule.capped(scores[1]) + masks[1]]
        weights = rule.softmax(torch.cat(scores, 3), (heads, -1, 1)).to(value.dtype)
        on_prompt, on_own = weights.split_with_sizes([part.shape[3] for part in scores], 3)
        return (self._unseated(self._seated(on_prompt) @ values) + on_own @ own[1]).flatten(1, 2)


class FlatCursor:
    """For models that cannot run on trees: the stock forward pass over whole rows, at every step."""

    def __init__(self, lm: Any, prompts: Sequence[Ids]) -> None:
        self._lm = lm
        self._run(list(prompts))

    def _run(self, rows: list[Ids]) -> None:
        trees = [grow(rows[start : start + _FLAT_ROWS]) for start in range(0, len(rows), _FLAT_ROWS)]
        parts = [flat_forward(self._lm, t, torch.tensor(t.tails, device=self._lm.device)[:, 0]) for t in trees]
        self._rows = rows
        self.hidden, self._logits = (torch.cat(part) for part in zip(*parts, strict=True))

    def logits(self) -> Tensor:
        return self._logits.clone()

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        self._run(
            [(*self._rows[parent], token) for parent, token in zip(parents.tolist(), tokens.tolist(), strict=True)]
        )
