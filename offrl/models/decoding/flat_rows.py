"""Decoding for a model that cannot run on trees: padded rows, with transformers' own cache."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from offrl.models.fast_paths import proven
from offrl.models.network import flat_forward
from offrl.models.tokens.packing import padded
from offrl.models.tokens.tree import Ids, grow

_ROWS_AT_ONCE = 8
"""Applies without a cache, where each row has logits for all of its tokens."""


def _pass(lm: Any, tokens: Tensor, mask: Tensor, cache: dict[str, Any], kept: int) -> tuple[Tensor, Tensor, Any]:
    """The last `kept` hidden states and logits, and the cache under the name that this model gives it."""
    offered = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :], "logits_to_keep": kept}
    taken = {name: value for name, value in offered.items() if name in inspect.signature(lm.forward).parameters}
    output = lm(input_ids=tokens, attention_mask=mask, use_cache=True, output_hidden_states=True, **taken, **cache)
    name = next(name for name, value in output.items() if hasattr(value, "reorder_cache"))
    return output.hidden_states[-1][:, -kept:], output.logits[:, -kept:].float(), {name: output[name]}


@dataclass(frozen=True)
class FlatRows:
    """Some sequences, with the model's state at the end of each."""

    lm: Any
    rows: list[Ids]
    hidden: Tensor
    logits: Tensor
    mask: Tensor | None = None
    cache: dict[str, Any] | None = None
    """None for a model whose cache gives other results. Its rows are run whole again."""

    @classmethod
    def read(cls, lm: Any, rows: Sequence[Ids]) -> "FlatRows":
        return cls._cached(lm, rows) if cache_suits(lm) else cls._whole(lm, rows)

    @classmethod
    def _cached(cls, lm: Any, rows: Sequence[Ids]) -> "FlatRows":
        tokens = padded([row[::-1] for row in rows], lm.device).flip(1)
        mask = (tokens >= 0).long()
        hidden, logits, cache = _pass(lm, tokens.clamp(min=0), mask, {}, 1)
        return cls(lm, list(rows), hidden[:, 0], logits[:, 0], mask, cache)

    @classmethod
    def _whole(cls, lm: Any, rows: Sequence[Ids]) -> "FlatRows":
        trees = [grow(rows[start : start + _ROWS_AT_ONCE]) for start in range(0, len(rows), _ROWS_AT_ONCE)]
        parts = [flat_forward(lm, tree, torch.tensor(tree.tails, device=lm.device)[:, 0]) for tree in trees]
        hidden, logits = map(torch.cat, zip(*parts, strict=True))
        return cls(lm, list(rows), hidden, logits)

    def copied(self) -> "FlatRows":
        return replace(self, cache=copy.deepcopy(self.cache))

    def extended(self, parents: Sequence[int], endings: Sequence[Ids]) -> "FlatRows":
        """Extends each parent by its ending, using up this cache. Only equal endings can be extended again."""
        rows = [self.rows[parent] + ending for parent, ending in zip(parents, endings, strict=True)]
        if self.cache is None or self.mask is None:
            return self._whole(self.lm, rows)
        chosen = torch.tensor(parents, device=self.lm.device)
        for cache in self.cache.values():
            cache.reorder_cache(chosen)
        tokens = padded(endings, self.lm.device)
        mask = torch.cat([self.mask[chosen], torch.ones_like(tokens)], 1)
        hidden, logits, cache = _pass(self.lm, tokens.clamp(min=0), mask, self.cache, tokens.shape[1])
        last = range(len(rows)), [len(ending) - 1 for ending in endings]
        return FlatRows(self.lm, rows, hidden[last], logits[last], mask, cache)


def cache_suits(lm: Any) -> bool:
    @torch.inference_mode()
    def compare() -> tuple[list[Tensor], list[Tensor]]:
        begun = FlatRows._cached(lm, [(1, 2, 3, 4, 5), (6, 7)]).extended([1, 0, 1], [(8,), (9,), (3,)])
        found = begun.extended([2, 1], [(4, 5, 6), (7,)])
        return [found.logits], [FlatRows._whole(lm, found.rows).logits]

    is_exact = getattr(lm, "cache_is_exact", True)
    return is_exact and proven("cached flat rows", type(lm).__name__, lm.get_input_embeddings().weight, compare)
