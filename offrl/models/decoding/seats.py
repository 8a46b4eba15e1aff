"""Continuous batching: a finished prompt gives its seat, or place in the batch, to a waiting one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from offrl.models.decoding.cache import Extension, NodeCache
from offrl.models.decoding.decoder import Decoder
from offrl.models.decoding.graphs import graph_of
from offrl.models.decoding.interface import Prompt
from offrl.models.decoding.search import Search, take_rows
from offrl.models.tokens.packing import on_device
from offrl.models.tokens.tree import Ids

_STEPS_BETWEEN_READS = 4
"""Applies with fixed shapes, since to learn which seats are done the host must wait for the device."""
_EMPTY = -1


@dataclass(frozen=True)
class Prefill:
    """Prompts that have been read into the cache, and wait for seats."""

    first: int
    """The number of its first prompt."""
    prompts: Sequence[Prompt]
    hidden: Tensor
    """[prompts, trunks, D]"""
    paths: Tensor
    """[prompts, longest] the slot of each token."""
    lengths: Tensor
    groups: Sequence[int]
    """Each prompt's group. Those of one group share many slots, and attend together on the plain path."""


class Seats:
    """One search over a cache.

    Where the decoder's kernels allow, every row runs at every step, and a GPU replays the step as a graph. Otherwise
    only the live rows run, which suits a processor.
    """

    def __init__(self, decoder: Decoder, cache: NodeCache, search: Search, first_slot: int, depth: int) -> None:
        """Its hypotheses fill the slots from `first_slot` on. `depth` is that of the longest prompt and reply."""
        self._decoder = decoder
        self._cache = cache
        self.search = search
        seats, count, length = search.results.shape
        self._is_fixed = decoder.has_fixed_steps(count)
        self._paths = search.step.new_zeros(seats, count, depth, dtype=torch.int32)
        self._lengths = search.step.new_ones(seats)
        self._hidden = decoder.no_states(seats * count).unflatten(0, (seats, count))
        rows = torch.arange(seats * count, device=search.step.device).view(seats, count)
        self._first_slots = first_slot + rows * length
        self._numbers = np.full(seats, _EMPTY)
        self._groups = np.zeros(seats, np.int64)
        self._replay: Callable[[], None] | None = None
        self._has_begun = False
        self.replies: dict[int, list[Ids]] = {}
        """The finished replies, by the prompt's number."""

    def seat(self, prefill: Prefill) -> None:
        """Takes steps until each of the prompts has had a seat."""
        seated = 0
        while seated < len(prefill.prompts):
            free = np.flatnonzero(self._numbers == _EMPTY)[: len(prefill.prompts) - seated]
            if len(free):
                self._admit(free, prefill, slice(seated, seated + len(free)))
                seated += len(free)
            else:
                self._run()

    def finish(self, before: float = np.inf) -> None:
        """Takes steps until every prompt with a number below `before` is done."""
        while ((self._numbers != _EMPTY) & (self._numbers < before)).any():
            self._run()

    def _admit(self, free: np.ndarray, prefill: Prefill, chosen: slice) -> None:
        seats = on_device(free, self._paths.device)
        self._numbers[free] = prefill.first + np.arange(chosen.start, chosen.stop)
        self._groups[free] = prefill.groups[chosen]
        self._paths[seats, :, : prefill.paths.shape[1]] = prefill.paths[chosen, None]
        self._lengths[seats] = prefill.lengths[chosen]
        self._hidden[seats] = prefill.hidden[chosen, None]
        self.search.admit(seats, prefill.prompts[chosen])

    def _run(self) -> None:
        if self._is_fixed and not self._has_begun:
            state = [each for each in (*vars(self).values(), *vars(self.search).values()) if isinstance(each, Tensor)]
            self._replay = graph_of(self.step, state, self.search.sampling.search)
        self._has_begun = True
        for _ in range(_STEPS_BETWEEN_READS if self._is_fixed else 1):
            (self._replay or self.step)()
        done = np.flatnonzero(self.search.done.cpu().numpy() & (self._numbers != _EMPTY))
        if len(done):
            replies = self.search.replies(on_device(done, self._paths.device))
            self.replies.update(zip(self._numbers[done].tolist(), replies, strict=True))
            self._numbers[done] = _EMPTY

    def _live_rows(self) -> tuple[Tensor | slice, list[int] | None]:
        """The rows to run, in the order of their prompts, and the size of each group of them."""
        if self._is_fixed:
            return slice(None), None
        order = np.argsort(self._numbers)
        places, members = self.search.live().cpu().numpy()[order].nonzero()
        sizes = np.unique(self._groups[order[places]], return_counts=True)[1].tolist()
        return on_device(order[places] * self._paths.shape[1] + members, self._paths.device), sizes

    def step(self) -> None:
        """Chooses every live row's next token, and reads it."""
        search = self.search
        count = search.sampling.count
        hidden = self._hidden.flatten(0, 1)
        positions = (self._lengths + search.step)[:, None].expand(-1, count)
        slots = self._first_slots + search.step[:, None]

        rows, _ = self._live_rows()
        choices = search.choose(self._decoder.vocabulary, self._decoder.logits(hidden[rows]), rows)
        parents, tokens = search.advance(choices, rows)
        if parents is not None:
            self._paths.copy_(take_rows(self._paths, parents))
        self._paths.scatter_(2, positions[:, :, None], slots.int()[:, :, None])

        rows, groups = self._live_rows()
        if groups != []:
            shared = self._lengths[:, None].expand(-1, count)
            parts = tokens, positions, self._paths, shared
            tokens, positions, paths, shared = (part.flatten(0, 1)[rows].contiguous() for part in parts)
            extension = Extension(self._cache, tokens, positions, paths, shared, count if self._is_fixed else 1, groups)
            hidden[rows] = self._decoder.extend([extension])
