"""Our own engine. Prompts are read as trees, a chunk at a time, and then take turns in a fixed number of seats."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from offrl.core.batching import batches
from offrl.models.checksum import checksum
from offrl.models.decoding.cache import NodeCache
from offrl.models.decoding.decoder import Decoder
from offrl.models.decoding.flat_rows import FlatRows
from offrl.models.decoding.interface import Prompt, SamplingParams
from offrl.models.decoding.search import Choices, Search, SearchLimits, search_for, search_over
from offrl.models.decoding.seats import Prefill, Seats
from offrl.models.fast_paths import has_kernels
from offrl.models.hardware import Hardware
from offrl.models.memory import in_halves
from offrl.models.metadata import ModelMetadata
from offrl.models.network import ForwardRequest
from offrl.models.packed_weights import held_weights
from offrl.models.tokens.packing import on_device
from offrl.models.tokens.tree import Ids, Sample, grow, shared_length

_CPU_BYTES = 600 << 20
_MOST_ROWS = 4096
"""A GPU's products are no faster beyond this."""
_MOST_CHUNK_NODES = 32768
_GROUP_ROWS = 64
_GROUP_WORK = {"cpu": 3e6, "cuda": 2e9}
"""The least that is worth a call of plain attention, in rows times keys times width."""
_GUIDED_TOP = 20
"""A critic's values mean little for tokens that the policy never takes, so samples come from this many."""


class _FlatFrontier:
    """The live hypotheses of a model on flat rows."""

    def __init__(self, decoder: Decoder, prompts: Sequence[Prompt]) -> None:
        self._decoder = decoder
        self._trunks = [FlatRows.read(trunk.lm, [prompt.tokens for prompt in prompts]) for trunk in decoder.trunks]

    def choose(self, search: Search, hypotheses: Tensor, rows: Tensor) -> Choices:
        logits = self._decoder.guided(self._trunks[0].logits[hypotheses], self._trunks[-1].hidden[hypotheses])
        return search.choose(self._decoder.vocabulary, logits, rows)

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        endings = [(token,) for token in tokens.tolist()]
        self._trunks = [rows.extended(parents.tolist(), endings) for rows in self._trunks]


@dataclass(frozen=True)
class _Size:
    """What a call needs room for."""

    seats: int
    chunk_nodes: int
    chunks: int
    """Those that the cache holds at once: one whose prompts are finishing, and one whose prompts are waiting."""
    depth: int
    samplings: tuple[SamplingParams, ...]


def _rounded_up(count: int) -> int:
    """Rounds up to one of a few values, so that similar calls have the same size and share a graph."""
    step = 1 << max(0, count.bit_length() - 2)
    return -(-count // step) * step


class TreeDecoder:
    """The built-in inference engine, which computes each shared prefix once."""

    def __init__(
        self,
        path: Path | str,
        hardware: Hardware,
        cache_bytes: int | None = None,
        metadata: ModelMetadata | None = None,
    ) -> None:
        self._hardware = hardware
        self._cache_bytes = cache_bytes
        self.load_weights(path, metadata)

    def load_weights(self, path: Path | str, metadata: ModelMetadata | None = None) -> None:
        self._kept: dict[_Size, tuple[NodeCache, list[Seats]]] = {}
        """On a GPU, the last call's cache and seats, with their graphs."""
        self.decoder = Decoder.load(path, self._hardware, metadata)
        self.renderer = self.decoder.policy.renderer
        length = self.renderer.prompt_format.max_new_tokens
        top = _GUIDED_TOP if self.decoder.critic else None
        self._limits = SearchLimits(self.renderer.end, length, self._hardware.device, top)

    def load_tensors(self, changed: Mapping[str, Tensor], start: Mapping[str, Tensor]) -> None:
        self.decoder.update(changed)

    def sleep(self) -> None:
        self._kept = {}
        torch.cuda.empty_cache()

    def checksum(self) -> int:
        return checksum(held_weights(self.decoder.policy.lm))

    def logprobs(self, rows: Sequence[Sample]) -> list[list[float]]:
        passes = self.decoder.network.over([rows], ForwardRequest())
        return [row for pack, outputs in passes for row in pack.by_sample(outputs["logprobs"])]

    @torch.inference_mode()
    def generate(self, prompts: Sequence[Prompt], samplings: Sequence[SamplingParams]) -> list[list[Ids]]:
        decode = self._on_flat_rows if self.decoder.policy.flat else self._on_trees
        return in_halves(partial(decode, samplings), prompts, "prompt") if prompts else []

    def _budget(self) -> int:
        held = sum(cache.nbytes for cache, _ in self._kept.values())
        return self._cache_bytes or self._hardware.spare_bytes(_CPU_BYTES, held)

    def _on_flat_rows(self, samplings: Sequence[SamplingParams], prompts: Sequence[Prompt]) -> list[list[Ids]]:
        depth = max(len(prompt.tokens) for prompt in prompts) + self._limits.length
        row_bytes = self.decoder.node_bytes * depth + 8 * self.decoder.vocabulary.size
        at_once = max(1, self._budget() // (row_bytes * max(sampling.count for sampling in samplings)))
        replies: list[list[Ids]] = [[] for _ in prompts]
        by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index].tokens))
        for batch in batches(by_length, at_once):
            chosen = [prompts[index] for index in batch]
            for sampling in samplings:
                found = search_over(_FlatFrontier(self.decoder, chosen), chosen, sampling, self._limits)
                for index, own in zip(batch, found, strict=True):
                    replies[index] += own
        return replies

    def _size(self, samplings: Sequence[SamplingParams], prompts: Sequence[Prompt], nodes: int) -> _Size:
        budget = 1 << (self._budget().bit_length() - 1) if self._hardware.is_gpu else self._budget()
        node_bytes = self.decoder.node_bytes
        counts = [sampling.count for sampling in samplings]
        seat_bytes = node_bytes * self._limits.length * sum(counts) + 8 * self.decoder.vocabulary.size * max(counts)
        seats = min(_rounded_up(len(prompts)), max(1, min(3 * budget // (4 * seat_bytes), _MOST_ROWS // max(counts))))
        longest = _rounded_up(max(len(prompt.tokens) for prompt in prompts))
        chunk_nodes = max(longest, min(_rounded_up(nodes), budget // (6 * node_bytes), _MOST_CHUNK_NODES))
        unseeded = tuple(replace(sampling, seed=0) for sampling in samplings)
        return _Size(seats, chunk_nodes, 1 if nodes <= chunk_nodes else 2, longest + self._limits.length, unseeded)

    def _room(self, size: _Size) -> tuple[NodeCache, list[Seats]]:
        cache = NodeCache(size.chunks * size.chunk_nodes)
        searches = []
        for sampling in size.samplings:
            search = search_for(sampling, size.seats, self._limits)
            searches.append(Seats(self.decoder, cache, search, cache.capacity, size.depth))
            cache.capacity += search.results.numel()
        return cache, searches

    def _on_trees(self, samplings: Sequence[SamplingParams], prompts: Sequence[Prompt]) -> list[list[Ids]]:
        tokens = [prompt.tokens for prompt in prompts]
        shared = [0, *map(shared_length, tokens, tokens[1:])]
        size = self._size(samplings, prompts, sum(map(len, tokens)) - sum(shared))
        room = self._kept.get(size)
        self._kept = {}  # before another is made, and so that a call that fails leaves none half used
        cache, searches = room or self._room(size)
        for seats, sampling in zip(searches, samplings, strict=True):
            seats.search.sampling = sampling

        groups = self._groups(tokens, shared, max(sampling.count for sampling in samplings))
        last_start = 0
        for number, chunk in enumerate(_chunks(tokens, shared, size.chunk_nodes)):
            for seats in searches:
                seats.finish(before=last_start)  # this chunk takes the slots of the one before last
            read = self._read(tokens[chunk], cache, number % 2 * size.chunk_nodes)
            for seats in searches:
                seats.seat(Prefill(chunk.start, prompts[chunk], *read, groups[chunk]))
            last_start = chunk.start
        for seats in searches:
            seats.finish()

        if has_kernels(self._hardware.device):
            self._kept[size] = cache, searches
        return [[reply for seats in searches for reply in seats.replies.pop(number)] for number in range(len(prompts))]

    def _read(self, prompts: Sequence[Ids], cache: NodeCache, first_slot: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each prompt's last hidden states, its slots and its length."""
        tree = grow(prompts)
        last = np.array(tree.tails)[:, 0]
        lengths = tree.depths[last] + 1
        paths = first_slot + tree.ancestors(last[:, None], np.minimum(np.arange(lengths.max()), lengths[:, None] - 1))
        device = self._hardware.device
        hidden = self.decoder.read(tree, cache, first_slot)[on_device(last, device)]
        return hidden, on_device(paths.astype(np.int32), device), on_device(lengths, device)

    def _groups(self, prompts: Sequence[Ids], shared: Sequence[int], count: int) -> list[int]:
        """Numbers groups of neighbouring prompts. A group ends with a dialogue, once it has enough work for a call."""
        width = self.decoder.policy.hidden_size + 200  # the mask and the softmax cost about as much as that
        groups = []
        group = rows = keys = 0
        for prompt, common in zip(prompts, shared, strict=True):
            may_end = 2 * common < len(prompt) or rows >= _GROUP_ROWS
            if may_end and rows * keys * width >= _GROUP_WORK[self._hardware.device.type]:
                group += 1
                rows = keys = common = 0
            rows += count
            keys += len(prompt) - common + count * self._limits.length // 4
            groups.append(group)
        return groups


def _chunks(prompts: Sequence[Ids], shared: Sequence[int], most_nodes: int) -> Iterator[slice]:
    """Runs of prompts whose trees have at most `most_nodes`. `shared` is what each has in common with the last."""
    start = nodes = 0
    for index, (prompt, common) in enumerate(zip(prompts, shared, strict=True)):
        nodes += len(prompt) - common
        if nodes > most_nodes:
            yield slice(start, index)
            start = index
            nodes = len(prompt)
    yield slice(start, len(prompts))
