"""Which queries see each key, in the form that the fused attention kernel reads."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offrl.models.attention import AttentionRule, additive, masked_attention
from offrl.models.fast_paths import ATTENTION_BLOCK, has_kernels, noise, proven
from offrl.models.tokens.packing import on_device
from offrl.models.tokens.tree import grow


@dataclass(frozen=True)
class Spans:
    """Key j is visible to query i when starts[j] <= i < ends[j]."""

    nodes: tuple[Tensor, ...]
    """Each token's start, end and position."""
    keys_of_queries: tuple[Tensor, ...]
    """For each block of queries, the blocks of keys that it sees any of: offsets into a list, and the list."""
    queries_of_keys: tuple[Tensor, ...]

    @classmethod
    def of(
        cls, starts: NDArray[np.int64], ends: NDArray[np.int64], positions: NDArray[np.int64], device: torch.device
    ) -> "Spans":
        firsts = np.arange(0, len(starts), ATTENTION_BLOCK)
        lowest = np.minimum.reduceat(starts, firsts)
        highest = np.maximum.reduceat(ends, firsts)
        visited = (lowest < firsts[:, None] + ATTENTION_BLOCK) & (firsts[:, None] < highest)
        lists = [(np.append(0, each.sum(1).cumsum()), each.nonzero()[1].copy()) for each in (visited, visited.T)]
        return cls(*(tuple(on_device(part, device) for part in parts) for parts in [(starts, ends, positions), *lists]))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        from offrl.models.kernels.span_attention import span_attention

        return span_attention(query, key, value, self, rule.scale, rule.reach)


def can_fuse_attention(query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> bool:
    """Whether the fused kernel can stand in for this layer's attention, backward pass included."""
    is_plain_softmax = not (rule.dropout or rule.cap) and rule.sinks is None
    if not (has_kernels(value.device) and is_plain_softmax and key.shape == value.shape):
        return False

    def compare() -> tuple[list[Tensor], list[Tensor]]:
        tree = grow([tuple(range(40)), (*range(9), *range(50, 80)), (7, 7, 7)])
        spans = Spans.of(np.arange(len(tree)), tree.ends, tree.depths, value.device)
        starts, ends, depths = spans.nodes
        small = AttentionRule(rule.scale, window=20 if rule.window else None)
        mask = additive((starts <= starts[:, None]) & (starts[:, None] < ends))
        mask = small.within_window(mask, lambda: depths[:, None] - depths)
        given = [noise(value, len(tree) + n, *part.shape[1:])[n:] for n, part in enumerate((query, key, value))]
        queries, keys, values = (part.requires_grad_() for part in given)
        fast = spans.attend(queries, keys, values, small)
        plain = masked_attention(queries[None], keys[None], values[None], mask[None, None], small)[0]
        upstream = queries.detach().flip(0)
        found, expected = ([out, *torch.autograd.grad(out, given, upstream)] for out in (fast, plain))
        return found, expected

    return proven("fused attention", (query.shape[1:], key.shape[1:], bool(rule.window)), value, compare)
