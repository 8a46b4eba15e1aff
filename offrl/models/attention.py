"""Attention over token trees, plugged into stock transformers models."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from offrl.tokens.tree import Tree

IMPLEMENTATION = "offrl_tree"
_BLOCK = 128
_WIDTH_STEP = {"cpu": 16, "cuda": 256}
"""A processor pays for padding, and a GPU for the number of calls."""


@dataclass(frozen=True)
class AttentionRule:
    """How one layer attends, as the stock model states it."""

    scale: float
    dropout: float = 0.0
    window: int | None = None
    """A token sees this many positions, its own included."""
    cap: float | None = None
    """Gemma 2's soft limit on scores."""
    sinks: Tensor | None = None
    """For each head, the score of a key that has no value, as in gpt-oss."""

    def capped(self, scores: Tensor) -> Tensor:
        return self.cap * (scores / self.cap).tanh() if self.cap else scores

    def within_window(self, mask: Tensor, distances: Callable[[], Tensor]) -> Tensor:
        """`distances` gives how far each key lies before its query, in a shape that fits the additive `mask`."""
        return torch.where(distances() < self.window, mask, -torch.inf) if self.window else mask

    def softmax(self, scores: Tensor, heads: tuple[int, ...]) -> Tensor:
        """Over the last axis. `heads` is the shape that lines the heads up with `scores`."""
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.to(scores.dtype).view(heads).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionRule], Tensor]
"""(layer, query, key, value, rule) to output. The tensors are [tokens, heads, head size]."""


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    layer: Any = module.layer_idx
    rule = AttentionRule(scaling or query.shape[2] ** -0.5, dropout, sliding_window, softcap, s_aux)
    return attend(layer, query, key, value, rule).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attention)


def run_trunk(trunk: nn.Module, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """Last hidden states [N, D] for a flat list of tokens; `attend` decides what each one sees."""
    output = trunk(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend)
    hidden: Tensor = output.last_hidden_state.squeeze(0)
    return hidden


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rule: AttentionRule) -> Tensor:
    """All of [batch, tokens, heads, head size], with an additive mask of [batch, 1, queries, keys]."""
    groups = query.shape[2] // key.shape[2]
    if groups > 1:  # the fused GPU kernel that takes a mask has no grouped heads
        key = key.repeat_interleave(groups, 2)
        value = value.repeat_interleave(groups, 2)
    query, key, value = (part.to(value.dtype).transpose(1, 2) for part in (query, key, value))
    if rule.cap or rule.sinks is not None:  # no fused kernel has these
        weights = rule.softmax(rule.capped((query @ key.mT).float() * rule.scale) + mask, (-1, 1, 1))
        return (F.dropout(weights.to(value.dtype), rule.dropout) @ value).transpose(1, 2)
    output = F.scaled_dot_product_attention(query, key, value, mask.to(value.dtype), rule.dropout, scale=rule.scale)
    return output.transpose(1, 2)


def additive(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf)


class TreeAttention:
    """Block-sparse attention whose cost grows with a tree's size times its depth, not with its size squared.

    In pre-order, every ancestor of a node is either in the node's own block or an ancestor of the block's first
    node. So a block of queries needs only those keys, and blocks that need about as many run as one batched call.
    """

    def __init__(self, tree: Tree, device: torch.device) -> None:
        size = len(tree)
        step = _WIDTH_STEP[device.type]
        block = -(-size // -(-size // _BLOCK))
        by_width: dict[int, list[tuple[int, np.ndarray]]] = defaultdict(list)
        for start in range(0, size, block):
            needed = np.concatenate([tree.path(start)[:-1], np.arange(start, min(start + block, size))])
            width = -(-len(needed) // step) * step
            by_width[width].append((start, np.pad(needed, (0, width - len(needed)), constant_values=size)))
        starts, needs = zip(*chain.from_iterable(by_width.values()), strict=True)
        order = (np.array(starts)[:, None] + np.arange(block)).ravel()
        queries, keys, ends, self._back, self._depths = (
            torch.as_tensor(part, device=device)
            for part in (order, np.concatenate(needs), tree.ends, np.argsort(order)[:size], tree.depths)
        )
        # Spare queries in the last block repeat the last node, so that no row of a mask is empty.
        self._queries = queries.clamp(max=size - 1)
        self._keys = keys.clamp(max=size - 1)
        self._shapes = [(len(blocks), block, width) for width, blocks in by_width.items()]
        self._height = int(tree.depths.max()) + 1
        masks = [
            additive((seen[:, None] <= asking[:, :, None]) & (asking[:, :, None] < end[:, None]))[:, None]
            for asking, seen, end in zip(
                self._split(self._queries, 1), self._split(keys, 2), self._split(ends[self._keys], 2), strict=True
            )
        ]
        self._masks: dict[int | None, list[Tensor]] = {None: masks}

    def _split(self, rows: Tensor, axis: int) -> list[Tensor]:
        """For each width, [blocks, queries or keys, …]."""
        parts = rows.split_with_sizes([shape[0] * shape[axis] for shape in self._shapes])
        return [part.unflatten(0, (shape[0], -1)) for part, shape in zip(parts, self._shapes, strict=True)]

    def _masks_for(self, rule: AttentionRule) -> list[Tensor]:
        window = rule.window if rule.window and rule.window < self._height else None
        if window not in self._masks:
            asking = self._split(self._depths[self._queries], 1)
            seen = self._split(self._depths[self._keys], 2)
            self._masks[window] = [
                rule.within_window(mask, partial(torch.sub, queries[:, None, :, None], keys[:, None, None]))
                for mask, queries, keys in zip(self._masks[None], asking, seen, strict=True)
            ]
        return self._masks[window]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        queries = self._split(query.contiguous().index_select(0, self._queries), 1)
        keys, values = (self._split(part.contiguous().index_select(0, self._keys), 2) for part in (key, value))
        groups = zip(queries, keys, values, self._masks_for(rule), strict=True)
        outputs = [masked_attention(*group, rule).flatten(0, 1) for group in groups]
        return torch.cat(outputs).index_select(0, self._back)
