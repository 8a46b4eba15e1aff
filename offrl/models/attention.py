"""Attention over token trees, plugged into stock transformers models."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from offrl.tokens.tree import Tree

IMPLEMENTATION = "offrl_tree"
_BLOCK = 128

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
        key, value = key.repeat_interleave(groups, 2), value.repeat_interleave(groups, 2)
    query, key, value = (part.to(value.dtype).transpose(1, 2) for part in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, mask.to(value.dtype), dropout, scale=scale).transpose(1, 2)


def additive(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf)


class TreeAttention:
    """Block-sparse attention whose cost grows with a tree's size times its depth, not with its size squared.

    In pre-order, every ancestor of a node is either in the node's own block or an ancestor of the block's first
    node. So a block of queries needs only those keys, and all blocks run as one batched call on any device.
    """

    def __init__(self, tree: Tree, device: torch.device) -> None:
        size = len(tree)
        block = -(-size // -(-size // _BLOCK))
        starts = range(0, size, block)
        needed = [np.concatenate([tree.path(s)[:-1], np.arange(s, min(s + block, size))]) for s in starts]
        width = -(-max(map(len, needed)) // 16) * 16
        padded = np.stack([np.pad(nodes, (0, width - len(nodes)), constant_values=size) for nodes in needed])
        keys = torch.as_tensor(padded, device=device)
        self._keys = keys.clamp(max=size - 1)
        # Spare queries in the last block repeat the last node, so that no row of the mask is empty.
        self._queries = torch.arange(len(starts) * block, device=device).clamp(max=size - 1).view(-1, block)
        ends = torch.as_tensor(tree.ends, device=device)[self._keys]
        queries = self._queries[:, :, None]
        self._mask = additive((keys[:, None] <= queries) & (queries < ends[:, None]))[:, None]

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        def blocks(part: Tensor, index: Tensor) -> Tensor:
            return part.contiguous().index_select(0, index.flatten()).view(*index.shape, *part.shape[1:])

        output = masked_attention(
            blocks(query, self._queries), blocks(key, self._keys), blocks(value, self._keys), self._mask, scale, dropout
        )
        return output.flatten(0, 1)[: len(query)]
