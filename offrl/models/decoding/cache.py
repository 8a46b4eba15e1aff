"""What decoding keeps of the tokens that it has read, and the layout of a pass that adds to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offrl.models.attention import AttentionRule, masked_attention
from offrl.models.fast_paths import has_kernels, noise, proven
from offrl.models.linear_attention import DeltaInputs, delta_rule
from offrl.models.tokens.packing import on_device
from offrl.models.tree_layout import INPUTS, KEYS, MEMORIES

Place = tuple[int, str, int]
"""A trunk, a kind of entry, and a layer."""


@dataclass
class NodeCache:
    """A slot for each token, in every layer. Hypotheses list the slots that they see, so none is ever copied."""

    capacity: int = 0
    stores: dict[Place, Tensor] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self.stores.values())

    def write(self, place: Place, slots: Tensor | slice, entries: Tensor) -> Tensor:
        """Stores entries at `slots`, and returns the whole store of that place."""
        store = self.stores.get(place, entries[:0])
        if len(store) < self.capacity:
            self.stores[place] = entries.new_empty(self.capacity, *entries.shape[1:])
            self.stores[place][: len(store)] = store
        self.stores[place][slots] = entries
        return self.stores[place]


@dataclass
class _Group:
    """Neighbouring rows, and all the slots that any of them sees."""

    rows: slice
    slots: Tensor | slice
    distances: NDArray[np.int32]
    """[rows, slots] how far each slot lies before each row. Negative if the row does not see it."""
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def of(self, store: Tensor) -> Tensor:
        return store[self.slots] if isinstance(self.slots, slice) else store.index_select(0, self.slots)

    def mask(self, rule: AttentionRule, like: Tensor) -> Tensor:
        if rule.window not in self._masks:
            visible = self.distances.view(np.uint32) < rule.reach
            mask = np.where(visible, np.float32(0), np.float32(-np.inf))[None, None]
            self._masks[rule.window] = on_device(mask, like.device).to(like.dtype)
        return self._masks[rule.window]

    def sees(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """What each row sees of the slots that were filled before this pass, and what it sees of the rows."""
        own = (self.distances == 0).argmax(1)
        of_past = (self.distances >= 0).astype(np.float32)
        of_rows = of_past[:, own]
        of_past[:, own] = 0
        return on_device(of_past, device), on_device(of_rows, device)


@dataclass
class Extension:
    """New tokens for one cache. Row i sees the slots `paths[i, : positions[i] + 1]`, and fills the last of them."""

    cache: NodeCache
    tokens: Tensor
    positions: Tensor
    paths: Tensor
    shared: Tensor
    """For each row, how many slots at the start of its path its whole run has."""
    run: int = 1
    """The rows come in runs of this many, each with one position."""
    groups: Sequence[int] | None = None
    """How many rows attend together on the plain path. None is all of them, over a cache that has no gaps."""
    waited: bool = False
    """Whether any layer took the plain path, for which the host must read the rows."""

    @cached_property
    def _slots(self) -> Tensor:
        return self.paths.gather(1, self.positions[:, None])[:, 0].long()

    @cached_property
    def _groups(self) -> list[_Group]:
        self.waited = True
        device = self.paths.device
        positions = self.positions.cpu().numpy()
        paths = self.paths.cpu().numpy()
        groups = []
        for start, end in pairwise(accumulate(self.groups or [len(paths)], initial=0)):
            own = positions[start:end, None]
            depths = np.minimum(np.arange(own.max() + 1), own)  # past its end, a row repeats its own slot
            rows = np.arange(end - start)[:, None]
            seen = paths[start + rows, depths]
            is_seen = np.zeros(seen.max() + 1, bool)
            is_seen[seen if self.groups else slice(None)] = True
            slots = np.flatnonzero(is_seen)
            columns = np.empty(len(is_seen), np.int64)
            columns[slots] = np.arange(len(slots))
            distances = np.full((end - start, len(slots)), -1, np.int32)
            distances[rows, columns[seen]] = own - depths
            listed = on_device(slots, device) if self.groups else slice(len(slots))
            groups.append(_Group(slice(start, end), listed, distances))
        return groups

    def _plain_attention(self, query: Tensor, store: Tensor, rule: AttentionRule) -> Tensor:
        parts = []
        for group in self._groups:
            keys, values = group.of(store)[None].tensor_split([query.shape[2]], 3)
            parts.append(masked_attention(query[None, group.rows], keys, values, group.mask(rule, store), rule)[0])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _fused_attention(self, query: Tensor, store: Tensor, rule: AttentionRule) -> Tensor:
        from offrl.models.kernels.slot_attention import slot_attention

        return slot_attention(query, store, self.paths, self.positions, self.shared, self.run, rule)

    def _can_fuse(self, query: Tensor, store: Tensor, rule: AttentionRule) -> bool:
        def compare() -> tuple[list[Tensor], list[Tensor]]:
            own = 70 + torch.arange(2 * self.run).view(self.run, 2)
            paths = torch.cat([torch.arange(70).expand(self.run, 70), own], 1).to(self.paths)
            positions = torch.full((self.run,), 71).to(self.positions)
            rows = Extension(NodeCache(), positions, positions, paths, positions - 1, self.run)
            sinks = None if rule.sinks is None else noise(store, query.shape[1])
            small = AttentionRule(rule.scale, 0.0, rule.window and 20, rule.cap, sinks)
            given = noise(store, self.run, *query.shape[1:]), noise(store, 70 + own.numel(), *store.shape[1:]), small
            return [rows._fused_attention(*given)], [rows._plain_attention(*given)]

        if not has_kernels(store.device) or store.shape[2] != 2 * query.shape[2]:
            return False
        case = query.shape[1:], store.shape[1], self.run, bool(rule.window), rule.cap, rule.sinks is None
        return proven("cached attention", case, store, compare)

    def attend(self, place: Place, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        store = self.cache.write(place, self._slots, torch.cat([key.to(value.dtype), value], 2))
        attention = self._fused_attention if self._can_fuse(query, store, rule) else self._plain_attention
        return attention(query, store, rule)

    def earlier(self, place: Place, inputs: Tensor, count: int) -> Tensor:
        """[rows, count, channels] the inputs of each row's parent, grandparent and so on."""
        store = self.cache.write(place, self._slots, inputs)
        depths = self.positions[:, None] - torch.arange(1, count + 1, device=inputs.device)
        return store[self.paths.gather(1, depths.clamp(min=0))] * (depths >= 0)[:, :, None]

    def recur(self, place: Place, inputs: DeltaInputs) -> Tensor:
        none = inputs.no_memories()
        store = self.cache.write(place, self._slots, none.new_zeros(len(self._slots), *none.shape[1:]))
        found = [delta_rule(inputs[group.rows], group.of(store), *group.sees(store.device)) for group in self._groups]
        outputs, memories = map(torch.cat, zip(*found, strict=True))
        self.cache.write(place, self._slots, memories)
        return outputs


@dataclass(frozen=True)
class CacheLayout:
    """One trunk's pass over some extensions, end to end. Any rows after theirs are filler."""

    trunk: int
    extensions: Sequence[Extension]

    def _joined(self, rows: int, work: Callable[[Extension, slice], Tensor]) -> Tensor:
        edges = list(accumulate((len(extension.tokens) for extension in self.extensions), initial=0))
        parts = [work(each, slice(*span)) for each, span in zip(self.extensions, pairwise(edges), strict=True)]
        if rows > edges[-1]:
            parts.append(parts[0].new_zeros(rows - edges[-1], *parts[0].shape[1:]))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        place = self.trunk, KEYS, layer
        return self._joined(
            len(query), lambda each, rows: each.attend(place, query[rows], key[rows], value[rows], rule)
        )

    def recent(self, layer: int, inputs: Tensor, count: int) -> list[Tensor]:
        place = self.trunk, INPUTS, layer
        earlier = self._joined(len(inputs), lambda each, rows: each.earlier(place, inputs[rows], count - 1))
        return [inputs, *earlier.unbind(1)]

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        place = self.trunk, MEMORIES, layer
        return self._joined(len(inputs.key), lambda each, rows: each.recur(place, inputs[rows]))
