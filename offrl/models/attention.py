"""Attention over token trees, plugged into stock transformers models."""

from collections import defaultdict
from collections.abc import Callable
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

Attend = Callable[[int, Tensor, Tensor, Tensor, float | None, float], Tensor]
"""(layer, query, key, value, scale, dropout) to output. The tensors are [tokens, heads, head size]."""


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
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    layer: Any = module.layer_idx
    return attend(layer, query, key, value, scaling, dropout).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attention)


def run_trunk(trunk: nn.Module, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """Last hidden states [N, D] for a flat list of tokens; `attend` decides what each one sees."""
    output = trunk(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend)
    hidden: Tensor = output.last_hidden_state.squeeze(0)
    return hidden


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None, dropout: float
) -> Tensor:
    """All of [batch, tokens, heads, head size], with an additive mask of [batch, 1, queries, keys]."""
    groups = query.shape[2] // key.shape[2]
    if groups > 1:  # the fused GPU kernel that takes a mask has no grouped heads
        key = key.repeat_interleave(groups, 2)
        value = value.repeat_interleave(groups, 2)
    query, key, value = (part.to(value.dtype).transpose(1, 2) for part in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, mask.to(value.dtype), dropout, scale=scale).transpose(1, 2)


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
        queries, keys, ends, self._back = (
            torch.as_tensor(part, device=device)
            for part in (order, np.concatenate(needs), tree.ends, np.argsort(order)[:size])
        )
        # Spare queries in the last block repeat the last node, so that no row of a mask is empty.
        self._queries = queries.clamp(max=size - 1)
        self._keys = keys.clamp(max=size - 1)
        self._shapes = [(len(blocks), block, width) for width, blocks in by_width.items()]
        self._masks = [
            additive((seen[:, None] <= asking[:, :, None]) & (asking[:, :, None] < end[:, None]))[:, None]
            for asking, seen, end in zip(
                self._split(self._queries, 1), self._split(keys, 2), self._split(ends[self._keys], 2), strict=True
            )
        ]

    def _split(self, rows: Tensor, axis: int) -> list[Tensor]:
        """For each width, [blocks, queries or keys, …]."""
        parts = rows.split_with_sizes([shape[0] * shape[axis] for shape in self._shapes])
        return [part.unflatten(0, (shape[0], -1)) for part, shape in zip(parts, self._shapes, strict=True)]

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        queries = self._split(query.contiguous().index_select(0, self._queries), 1)
        keys, values = (self._split(part.contiguous().index_select(0, self._keys), 2) for part in (key, value))
        groups = zip(queries, keys, values, self._masks, strict=True)
        outputs = [masked_attention(*group, scale, dropout).flatten(0, 1) for group in groups]
        return torch.cat(outputs).index_select(0, self._back)
