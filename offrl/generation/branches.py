"""Decoding for live requests: each grows a tree on its own conversation's cache, and one pass serves them all.

A request is a generator. It yields the continuations of its prompt that it wants to know about, and is sent the
log-probabilities of the token after each.
"""

from collections import OrderedDict
from collections.abc import Generator, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from offrl.generation.decoding_model import DecodingModel
from offrl.models.attention import AttentionRule, additive, masked_attention, run_trunk
from offrl.models.network import flat_forward, stock_logits
from offrl.tokens.tree import Ids, grow, shared_length

T = TypeVar("T")
_SPARE_SLOTS = 96
_MOST_ROWS = 384
"""Each is as wide as the vocabulary."""
Stores = dict[tuple[int, int], Tensor]
"""For each trunk and layer, keys and values [2, slots, heads, head size]."""


def _filled(rows: Tensor) -> Tensor:
    """Zeros round the rows up to one of a few counts, by at most a quarter when there are many.

    oneDNN compiles and keeps a kernel for each count. With every count, a server would compile for ever, and grow.
    """
    step = 1 if len(rows) <= 4 else 2 if len(rows) <= 32 else 1 << (len(rows).bit_length() - 3)
    return torch.cat([rows, rows.new_zeros(-len(rows) % step, *rows.shape[1:])])


@dataclass
class Branches:
    """One prompt and what has been tried after it. A path is the tokens from the prompt's end to a node."""

    prompt: Ids
    stores: Stores = field(default_factory=dict)
    used: int = 0
    slots: dict[Ids, list[int]] = field(default_factory=dict)
    """For each path, the slots of its nodes."""
    hidden: dict[Ids, Tensor] = field(default_factory=dict)
    """For each path, [trunks, D]."""
    positions: list[int] = field(default_factory=list)
    """Of the slots after the prompt's."""
    crowd: int = 1
    """How many searches shared the last pass."""

    def grow(self, paths: Sequence[Ids]) -> "_Growth":
        length = len(self.prompt)
        start = self.used
        tokens = list(self.prompt[start:])
        positions = list(range(start, length))
        new: dict[Ids, int] = {(): len(tokens) - 1} if tokens else {}
        self.slots.setdefault((), [])
        for path in paths:
            if path not in self.slots:
                for prefix in (path[:depth] for depth in range(1, len(path) + 1)):
                    if prefix not in self.slots:
                        self.slots[prefix] = [*self.slots[prefix[:-1]], start + len(tokens)]
                        new[prefix] = len(tokens)
                        tokens.append(prefix[-1])
                        positions.append(length + len(prefix) - 1)
                        self.positions.append(positions[-1])
        self.used += len(tokens)
        visible = np.arange(self.used) <= np.minimum(positions, length - 1)[:, None]
        for path, row in new.items():
            visible[row, self.slots[path]] = True
        return _Growth(self, tokens, positions, new, additive(torch.from_numpy(visible))[None, None])


@dataclass
class _Growth:
    branches: Branches
    tokens: list[int]
    positions: list[int]
    new: dict[Ids, int]
    mask: Tensor

    def attend(self, place: tuple[int, int], query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        stores = self.branches.stores
        end = self.branches.used
        start = end - len(self.tokens)
        store = stores.get(place)
        if store is None or store.shape[1] < end:
            stores[place] = value.new_empty(2, end + _SPARE_SLOTS, *value.shape[1:])
            stores[place][:, :start] = 0 if store is None else store[:, :start]
            store = stores[place]
        store[0, start:end] = key
        store[1, start:end] = value
        self.mask = self.mask.to(value.device)
        mask = rule.within_window(self.mask, self._distances)
        return masked_attention(query[None], store[:1, :end], store[1:, :end], mask, rule)[0]

    def _distances(self) -> Tensor:
        positions = torch.tensor([*range(len(self.branches.prompt)), *self.branches.positions], device=self.mask.device)
        return positions[-len(self.tokens) :, None] - positions


@dataclass(frozen=True)
class Visit:
    """Paths to extend in one request's tree."""

    branches: Branches
    paths: list[Ids]
    """With none, the prompt is only read."""
    searches: int = 1
    unscored: Sequence[Ids] = ()
    """Paths of which only the hidden state is wanted."""


DecodeTask = Generator[Visit, Tensor, T]


def together(searches: Sequence[DecodeTask[Any]]) -> DecodeTask[list[Any]]:
    """Searches on one prompt, sharing their passes."""
    results: list[Any] = [None] * len(searches)
    replies: dict[int, Any] = dict.fromkeys(range(len(searches)))
    while True:
        visits = {}
        for index, rows in replies.items():
            try:
                visits[index] = searches[index].send(rows)
            except StopIteration as stop:
                results[index] = stop.value
        if not visits:
            return results
        asked = list(visits.values())
        paths = [p for v in asked for p in v.paths]
        unscored = [p for v in asked for p in v.unscored]
        rows = yield Visit(asked[0].branches, paths, sum(v.searches for v in asked), unscored)
        replies = dict(zip(visits, rows.split_with_sizes([len(visit.paths) for visit in asked]), strict=True))


class ConversationCache:
    """The keys and values of each conversation's last prompt. Only tokens equal to a new prompt's are ever reused."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.bytes = 0
        self.reused = 0
        self.read = 0
        self._kept: OrderedDict[Hashable, tuple[Ids, Stores]] = OrderedDict()

    def _take(self, conversation: Hashable) -> tuple[Ids, Stores]:
        prompt, stores = self._kept.pop(conversation, ((), {}))
        self.bytes -= sum(store.nbytes for store in stores.values())
        return prompt, stores

    def open(self, conversation: Hashable, prompt: Ids) -> Branches:
        earlier, stores = self._take(conversation)
        shared = min(shared_length(earlier, prompt), len(prompt) - 1)
        self.reused = self.reused + shared
        self.read = self.read + len(prompt) - shared
        return Branches(prompt, stores, shared)

    def keep(self, conversation: Hashable, branches: Branches) -> None:
        self._take(conversation)
        if branches.stores:
            self._kept[conversation] = branches.prompt, branches.stores
            self.bytes += sum(store.nbytes for store in branches.stores.values())
        while self.bytes > self._limit:
            self._take(next(iter(self._kept)))


class Stepper:
    """Runs the model for many requests' trees in one pass."""

    def __init__(self, model: DecodingModel) -> None:
        self._model = model
        self._device = model.banned.device
        self._running: list[tuple[DecodeTask[Any], Visit, Future[Any]]] = []

    def __len__(self) -> int:
        return len(self._running)

    def _resume(self, search: DecodeTask[Any], rows: Any, result: Future[Any]) -> None:
        try:
            self._running.append((search, search.send(rows), result))
        except StopIteration as stop:
            result.set_result(stop.value)
        except Exception as error:  # one request's fault is its own
            result.set_exception(error)

    @torch.inference_mode()
    def start(self, search: DecodeTask[T], result: Future[T]) -> None:
        self._resume(search, None, result)

    @torch.inference_mode()
    def step(self) -> None:
        """One pass for every running request. Others may start between passes."""
        asked = accumulate(len(visit.paths) for _, visit, _ in self._running)
        count = max(1, sum(rows <= _MOST_ROWS for rows in asked))  # the rest go first in the next pass
        running = self._running[:count]
        self._running = self._running[count:]
        visits = [visit for _, visit, _ in running]
        try:
            logits = self._flat(visits) if self._model.policy.flat else self._on_trees(visits)
            rows = logits.log_softmax(1).index_fill_(1, self._model.banned, -torch.inf)
        except Exception as error:
            for *_, result in running:
                result.set_exception(error)
            return
        crowd = sum(visit.searches for visit in visits)
        for (search, visit, result), own in zip(running, rows.split([len(v.paths) for v in visits]), strict=True):
            visit.branches.crowd = crowd
            self._resume(search, own, result)

    def _on_trees(self, visits: list[Visit]) -> Tensor:
        growths = (visit.branches.grow([*visit.paths, *visit.unscored]) for visit in visits)
        if grown := [growth for growth in growths if growth.tokens]:
            sizes = [len(growth.tokens) for growth in grown]
            tokens, positions = (
                _filled(torch.tensor([v for growth in grown for v in getattr(growth, name)], device=self._device))
                for name in ("tokens", "positions")
            )

            sizes.append(len(tokens) - sum(sizes))

            def attend(
                trunk: int, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule
            ) -> Tensor:
                queries, keys, values = (part.split_with_sizes(sizes) for part in (query, key, value))
                parts = zip(grown, queries, keys, values, strict=False)
                return torch.cat([*(one.attend((trunk, layer), q, k, v, rule) for one, q, k, v in parts), queries[-1]])

            trunks = enumerate(self._model.trunks)
            hidden = torch.stack(
                [run_trunk(t.lm.base_model, tokens, positions, partial(attend, n)) for n, t in trunks], 1
            )
            for growth, own in zip(grown, hidden.split_with_sizes(sizes), strict=False):
                growth.branches.hidden |= {path: own[row] for path, row in growth.new.items()}
        asked = [visit.branches.hidden[path] for visit in visits for path in visit.paths]
        if not asked:
            return torch.empty(0, self._model.policy.vocabulary, device=self._device)
        states = _filled(torch.stack(asked))
        logits = stock_logits(self._model.policy.lm, states[:, 0])
        return self._model.guided(logits, states[:, -1])[: len(asked)]

    def _flat(self, visits: list[Visit]) -> Tensor:
        """For models that cannot run on trees, and so keep no cache."""
        parts = []
        for visit in visits:
            tree = grow([visit.branches.prompt + path for path in [(), *visit.paths]])
            nodes = torch.tensor(tree.tails, device=self._device)[:, 0]
            found = [flat_forward(trunk.lm, tree, nodes) for trunk in self._model.trunks]
            visit.branches.hidden |= zip([(), *visit.paths], torch.stack([h for h, _ in found], 1), strict=True)
            parts.append(self._model.guided(found[0][1][1:], found[-1][0][1:]))
        return torch.cat(parts)
