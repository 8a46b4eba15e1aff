"""Decoding for live requests: each grows a tree on its own conversation's cache, and one pass serves them all.

A request is a generator. It yields the continuations of its prompt that it wants to know about, and is sent the
log-probabilities of the token after each.
"""

from collections import OrderedDict
from collections.abc import Generator, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from offrl.models.decoding.cache import Extension, NodeCache
from offrl.models.decoding.decoder import Decoder, rounded_rows
from offrl.models.decoding.flat_rows import FlatRows
from offrl.models.tokens.packing import on_device
from offrl.models.tokens.tree import Ids, shared_length

T = TypeVar("T")
_SPARE_SLOTS = 96
_MOST_ROWS = 384
"""Each is as wide as the vocabulary."""


@dataclass
class Branches:
    """One prompt and what has been tried after it. A path is the tokens from the prompt's end to a node."""

    prompt: Ids
    cache: NodeCache = field(default_factory=NodeCache)
    used: int = 0
    slots: dict[Ids, list[int]] = field(default_factory=dict)
    """For each path, the slots of its nodes."""
    hidden: dict[Ids, Tensor] = field(default_factory=dict)
    """For each path, [trunks, D]."""
    crowd: int = 1
    """How many searches shared the last pass."""
    flat: list[FlatRows] = field(default_factory=list)
    """In place of `cache`, for a model that cannot run on trees: the prompt, as each trunk has read it."""

    def grow(self, paths: Sequence[Ids], device: torch.device) -> tuple[Extension, dict[Ids, int]] | None:
        """The tokens that the cache still lacks for `paths`, and the row of each new path. None if it has them all."""
        length = len(self.prompt)
        tokens = list(self.prompt[self.used :])
        positions = list(range(self.used, length))
        new: dict[Ids, int] = {(): len(tokens) - 1} if tokens else {}
        self.slots.setdefault((), [])
        for path in (path for path in paths if path not in self.slots):
            for prefix in (path[:depth] for depth in range(1, len(path) + 1)):
                if prefix not in self.slots:
                    self.slots[prefix] = [*self.slots[prefix[:-1]], self.used + len(tokens)]
                    new[prefix] = len(tokens)
                    tokens.append(prefix[-1])
                    positions.append(length + len(prefix) - 1)
        if not tokens:
            return None
        self.used += len(tokens)
        if self.used > self.cache.capacity:
            self.cache.capacity = self.used + _SPARE_SLOTS
        seen = np.tile(np.arange(max(positions) + 1, dtype=np.int32), (len(tokens), 1))
        for path, row in new.items():
            seen[row, length : length + len(path)] = self.slots[path]
        depths = on_device(positions, device)
        return Extension(self.cache, on_device(tokens, device), depths, on_device(seen, device), depths), new


@dataclass(frozen=True)
class PathQuery:
    """Paths to extend in one request's tree."""

    branches: Branches
    paths: list[Ids]
    """With none, the prompt is only read."""
    searches: int = 1
    unscored: Sequence[Ids] = ()
    """Paths of which only the hidden state is wanted."""


DecodeTask = Generator[PathQuery, Tensor, T]


def together(searches: Sequence[DecodeTask[Any]]) -> DecodeTask[list[Any]]:
    """Runs several searches on one prompt, sharing their passes."""
    results: list[Any] = [None] * len(searches)
    replies: dict[int, Any] = dict.fromkeys(range(len(searches)))
    while True:
        queries = {}
        for index, rows in replies.items():
            try:
                queries[index] = searches[index].send(rows)
            except StopIteration as stop:
                results[index] = stop.value
        if not queries:
            return results
        asked = list(queries.values())
        paths = [p for v in asked for p in v.paths]
        unscored = [p for v in asked for p in v.unscored]
        rows = yield PathQuery(asked[0].branches, paths, sum(v.searches for v in asked), unscored)
        replies = dict(zip(queries, rows.split_with_sizes([len(query.paths) for query in asked]), strict=True))


class ConversationCache:
    """The keys and values of each conversation's last prompt. Only tokens equal to a new prompt's are ever reused."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.bytes = 0
        self.reused = 0
        self.read = 0
        self._kept: OrderedDict[Hashable, tuple[Ids, NodeCache]] = OrderedDict()

    def _take(self, conversation: Hashable) -> tuple[Ids, NodeCache]:
        prompt, cache = self._kept.pop(conversation, ((), NodeCache()))
        self.bytes -= cache.nbytes
        return prompt, cache

    def open(self, conversation: Hashable, prompt: Ids) -> Branches:
        earlier, cache = self._take(conversation)
        shared = min(shared_length(earlier, prompt), len(prompt) - 1)
        self.reused += shared
        self.read += len(prompt) - shared
        return Branches(prompt, cache, shared)

    def keep(self, conversation: Hashable, branches: Branches) -> None:
        self._take(conversation)
        if branches.cache.stores:
            self._kept[conversation] = branches.prompt, branches.cache
            self.bytes += branches.cache.nbytes
        while self.bytes > self._limit:
            self._take(next(iter(self._kept)))


class Stepper:
    """Runs the model for many requests' trees in one pass."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._device = decoder.vocabulary.banned.device
        self._running: list[tuple[DecodeTask[Any], PathQuery, Future[Any]]] = []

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
        asked = accumulate(len(query.paths) for _, query, _ in self._running)
        count = max(1, sum(rows <= _MOST_ROWS for rows in asked))  # the rest go first in the next pass
        running = self._running[:count]
        self._running = self._running[count:]
        queries = [query for _, query, _ in running]
        try:
            logits = self._flat(queries) if self._decoder.policy.flat else self._on_trees(queries)
            rows = self._decoder.vocabulary.logprobs(logits)
        except Exception as error:
            for *_, result in running:
                result.set_exception(error)
            return
        crowd = sum(query.searches for query in queries)
        for (search, query, result), own in zip(running, rows.split([len(v.paths) for v in queries]), strict=True):
            query.branches.crowd = crowd
            self._resume(search, own, result)

    def _on_trees(self, queries: list[PathQuery]) -> Tensor:
        growths = [(v.branches, v.branches.grow([*v.paths, *v.unscored], self._device)) for v in queries]
        grown = [(branches, *growth) for branches, growth in growths if growth]
        if grown:
            extensions = [extension for _, extension, _ in grown]
            states = self._decoder.extend(extensions, rounded=True).split([len(each.tokens) for each in extensions])
            for (branches, _, new), own in zip(grown, states, strict=True):
                branches.hidden |= {path: own[row] for path, row in new.items()}
        asked = [query.branches.hidden[path] for query in queries for path in query.paths]
        if not asked:
            return torch.empty(0, self._decoder.vocabulary.size, device=self._device)
        return self._decoder.logits(rounded_rows(torch.stack(asked)))[: len(asked)]

    def _flat(self, queries: list[PathQuery]) -> Tensor:
        """Logits without trees: each request reads its prompt once, and runs its paths on copies of that cache."""
        parts = []
        for query in queries:
            branches = query.branches
            branches.flat = branches.flat or [FlatRows.read(t.lm, [branches.prompt]) for t in self._decoder.trunks]
            paths = [path for path in query.paths if path]
            read = [branches.flat]
            if paths:
                read.append([rows.copied().extended([0] * len(paths), paths) for rows in branches.flat])
            hidden = torch.cat([torch.stack([rows.hidden for rows in trunks], 1) for trunks in read])
            logits = self._decoder.guided(torch.cat([trunks[0].logits for trunks in read]), hidden[:, -1])
            places = {path: place for place, path in enumerate([(), *paths])}
            branches.hidden |= {path: hidden[place] for path, place in places.items()}
            parts.append(logits[[places[path] for path in query.paths]])
        return torch.cat(parts)
