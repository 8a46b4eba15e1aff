"""The layout of a token tree, in which each node sees its ancestors."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from offrl.models.attention import AttentionRule, additive, masked_attention
from offrl.models.fast_paths import has_kernels
from offrl.models.linear_attention import DeltaInputs, delta_rule
from offrl.models.spans import Spans, can_fuse_attention
from offrl.models.tokens.packing import on_device
from offrl.models.tokens.tree import Tree

_BLOCK = 128
_DELTA_BLOCK = {"cpu": 64, "cuda": 256}
_WIDTH_STEP = {"cpu": 16, "cuda": 256}
"""A processor pays for padding, and a GPU for the number of calls."""

Keep = Callable[[str, int, Tensor], None]
"""Takes what a later pass needs of each node, by its kind and its layer."""
KEYS = "keys"
INPUTS = "inputs"
MEMORIES = "memories"


class _Blocks:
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
            on_device(part, device)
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

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        queries = self._split(query.contiguous().index_select(0, self._queries), 1)
        keys, values = (self._split(part.contiguous().index_select(0, self._keys), 2) for part in (key, value))
        groups = zip(queries, keys, values, self._masks_for(rule), strict=True)
        outputs = [masked_attention(*group, rule).flatten(0, 1) for group in groups]
        return torch.cat(outputs).index_select(0, self._back)


class TreeLayout:
    """One tree on one device. What a kind of layer needs of it is worked out once, for all such layers."""

    def __init__(self, tree: Tree, device: torch.device, keep: Keep | None = None) -> None:
        self._tree = replace(tree)  # a copy, or `layout_of` would keep its key alive
        self._device = device
        self._keep = keep
        self.tokens = on_device(tree.tokens, device)
        self.positions = on_device(tree.depths, device)
        self.windows: set[int | None] = set()
        """The attention windows that its layers have asked for."""

    @cached_property
    def _blocks(self) -> _Blocks:
        return _Blocks(self._tree, self._device)

    @cached_property
    def _spans(self) -> Spans:
        return Spans.of(np.arange(len(self._tree)), self._tree.ends, self._tree.depths, self._device)

    def prepare(self) -> None:
        _ = self._spans if has_kernels(self._device) else self._blocks

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        self.windows.add(rule.window)
        if self._keep:
            self._keep(KEYS, layer, torch.cat([key.to(value.dtype), value], 2))
        attention = self._spans if can_fuse_attention(query, key, value, rule) else self._blocks
        return attention.attend(query, key, value, rule)

    @cached_property
    def _parents(self) -> Tensor:
        """Each node's parent. A root's is a node past the end."""
        size = len(self._tree)
        depths = self._tree.depths
        parents = self._tree.ancestors(np.arange(size), depths - 1)
        return on_device(np.where(depths > 0, parents, size), self._device)

    def recent(self, layer: int, inputs: Tensor, count: int) -> list[Tensor]:
        if self._keep:
            self._keep(INPUTS, layer, inputs)
        found = [inputs]
        while len(found) < count:
            found.append(F.pad(found[-1], (0, 0, 0, 1)).index_select(0, self._parents))
        return found

    @cached_property
    def _delta_blocks(self) -> list[tuple[slice, Tensor, Tensor, Tensor]]:
        """Each block's nodes; what they see of its first node's ancestors, and of each other; and the next one's."""
        tree = self._tree
        blocks = []
        past = np.zeros(0, np.int64)
        for start in range(0, len(tree), _DELTA_BLOCK[self._device.type]):
            own = np.arange(start, min(start + _DELTA_BLOCK[self._device.type], len(tree)))
            both = np.concatenate([past, own])
            visible = ((both <= own[:, None]) & (own[:, None] < tree.ends[both])).astype(np.float32)
            kept = np.flatnonzero(tree.ends[both] > own[-1] + 1)
            parts = visible[:, : len(past)].copy(), visible[:, len(past) :].copy(), kept
            sees_past, sees_own, carried = (on_device(part, self._device) for part in parts)
            blocks.append((slice(start, start + len(own)), sees_past, sees_own, carried))
            past = both[kept]
        return blocks

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        rule: Any = delta_rule
        if torch.is_grad_enabled() and has_kernels(self._device):  # what it saves would dwarf a GPU's pack budget
            rule = partial(checkpoint, delta_rule, use_reentrant=False)
        past = inputs.no_memories()
        outputs = []
        memories = []
        for rows, sees_past, sees_own, carried in self._delta_blocks:
            output, own = rule(inputs[rows], past, sees_past, sees_own)
            past = torch.cat([past, own]).index_select(0, carried)
            outputs.append(output)
            memories.append(own)
        if self._keep:
            self._keep(MEMORIES, layer, torch.cat(memories))
        return torch.cat(outputs)


_layouts: WeakKeyDictionary[Tree, TreeLayout] = WeakKeyDictionary()


def layout_of(tree: Tree, device: torch.device) -> TreeLayout:
    """The layout of a pack's tree. The thread that packs it, the policy and the reference model all share one."""
    if tree not in _layouts:
        _layouts[tree] = TreeLayout(tree, device)
    return _layouts[tree]
