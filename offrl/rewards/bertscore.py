"""BERTScore (Zhang et al. 2020): baseline-rescaled F1, without IDF."""

from collections.abc import Sequence
from itertools import chain, filterfalse
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoModel

from offrl.core.batching import by_length
from offrl.core.errors import UserError
from offrl.models.hardware import Hardware
from offrl.models.language_model import encoder_positions
from offrl.models.loading import POOLER, load_config, load_model, load_tokenizer
from offrl.models.memory import in_halves, pack_budget
from offrl.models.packed_weights import pack_weights
from offrl.models.text_encoder import TextEncoder, ranges
from offrl.models.tokens.packing import on_device
from offrl.rewards.encoders import Encoder

_MAX_TOKENS = 512
_CPU_BATCH_TOKENS = 1024
_BLOCK_TOKENS = {"cpu": 1024, "cuda": 8192}
_CPU_CACHE_BYTES = 500 << 20
_CACHED_TEXTS = 30_000
"""With a small encoder, an entry's bookkeeping outweighs its vectors."""


class Rows(NamedTuple):
    """Some texts' embeddings side by side, for matching."""

    vectors: Tensor
    """[texts, longest, D], of unit length. A shorter text repeats its last token, which changes no best match."""
    counted: Tensor
    """[texts, longest] false for those repeats, and for the encoder's own tokens, which are match targets only."""


class Embeddings:
    """The token embeddings of many texts, end to end in one tensor."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.numbers: dict[str, int] = {}
        self.lengths = np.zeros(0, np.int64)
        self._starts = np.zeros(0, np.int64)
        self._counted = np.zeros(0, bool)
        self._vectors = torch.empty(0, width, device=device)

    @property
    def nbytes(self) -> int:
        return self._vectors[: len(self._counted)].nbytes

    def add(self, texts: Sequence[str], lengths: NDArray[np.int64], vectors: Tensor, counted: NDArray[np.bool]) -> None:
        used = len(self._counted)
        if used + len(vectors) > len(self._vectors):
            self._vectors = F.pad(self._vectors[:used], (0, 0, 0, len(vectors) + used // 2))
        self._vectors[used : used + len(vectors)] = vectors
        self.numbers.update(zip(texts, range(len(self.numbers), len(self.numbers) + len(texts)), strict=True))
        self._starts = np.append(self._starts, used + lengths.cumsum() - lengths)
        self.lengths = np.append(self.lengths, lengths)
        self._counted = np.append(self._counted, counted)

    def numbers_of(self, texts: Sequence[str]) -> NDArray[np.int64]:
        return np.fromiter(map(self.numbers.__getitem__, texts), np.int64)

    def only(self, texts: Sequence[str]) -> "Embeddings":
        numbers = self.numbers_of(texts)
        tokens = ranges(self._starts[numbers], self.lengths[numbers])
        kept = Embeddings(self._vectors.shape[1], self._vectors.device)
        kept.add(texts, self.lengths[numbers], self._vectors[tokens], self._counted[tokens])
        return kept

    def rows(self, numbers: NDArray[np.int64]) -> Rows:
        lengths = self.lengths[numbers, None]
        places = np.arange(lengths.max())
        tokens = self._starts[numbers, None] + np.minimum(places, lengths - 1)
        device = self._vectors.device
        counted = on_device(self._counted[tokens] & (places < lengths), device)
        return Rows(F.embedding(on_device(tokens, device), self._vectors), counted)


def greedy_f1(cosines: Tensor, counted: tuple[Tensor, Tensor]) -> Tensor:
    """Raw F from cosines [..., candidate tokens, gold tokens]."""
    precision, recall = (
        cosines.amax(axis).where(mask, 0).sum(-1) / mask.sum(-1) for axis, mask in zip((-1, -2), counted, strict=True)
    )
    return (2 * precision * recall / (precision + recall)).nan_to_num(0)


class BertScore:
    """BERTScore (Zhang et al. 2020), which embeds each distinct text once."""

    def __init__(self, encoder: Encoder, hardware: Hardware, cache_bytes: int | None = None) -> None:
        config = load_config(encoder.name)
        if encoder.layer > config.num_hidden_layers:
            raise UserError(
                f"The encoder {encoder.name} has {config.num_hidden_layers} layers, so no layer {encoder.layer}."
            )
        config.num_hidden_layers = encoder.layer
        model = load_model(AutoModel, encoder.name, (POOLER,), config=config, dtype=hardware.dtype).to(hardware.device)
        pack_weights(model)
        self._tokenizer = load_tokenizer(encoder.name, split_special_tokens=True)
        self.encoder = TextEncoder(model, self._tokenizer.pad_token_id or 0)
        self._limit = min(_MAX_TOKENS, encoder_positions(model))
        self._baseline = encoder.baseline
        self._device = hardware.device
        self._budget = pack_budget(model) if hardware.is_gpu else _CPU_BATCH_TOKENS
        self._known = Embeddings(config.hidden_size, hardware.device)
        self._room = cache_bytes or hardware.spare_bytes(_CPU_CACHE_BYTES)

    def tokenise(self, texts: Sequence[str]) -> tuple[list[list[int]], list[list[int]]]:
        """Ids, and which of them the encoder added. The space makes a first word look like any other."""
        options = {"truncation": True, "max_length": self._limit, "return_special_tokens_mask": True}
        found = self._tokenizer([f" {text}" for text in texts], **options)
        return found["input_ids"], found["special_tokens_mask"]

    def _embed(self, wanted: Sequence[str]) -> Embeddings:
        """Embeddings that include all of `wanted`."""
        distinct = dict.fromkeys(wanted)
        if self._known.nbytes > self._room or len(self._known.numbers) > _CACHED_TEXTS:
            self._known = self._known.only(list(filter(self._known.numbers.__contains__, distinct)))
        texts = list(filterfalse(self._known.numbers.__contains__, distinct))
        if not texts:
            return self._known
        ids, added = self.tokenise(texts)
        lengths = np.fromiter(map(len, ids), np.int64)

        def encode(batch: Sequence[int]) -> list[Tensor]:
            return [F.normalize(self.encoder(list(map(ids.__getitem__, batch))).float(), dim=1)]

        batches = list(by_length(lengths.tolist(), self._budget))
        vectors = torch.cat([part for batch in batches for part in in_halves(encode, batch, "text")])
        order = list(chain.from_iterable(batches))
        counted = ~np.fromiter(chain.from_iterable(map(added.__getitem__, order)), bool)
        self._known.add(list(map(texts.__getitem__, order)), lengths[order], vectors, counted)
        return self._known

    def _rescaled(self, raw: Tensor) -> Tensor:
        return (raw - self._baseline) / (1 - self._baseline)

    @torch.inference_mode()
    def table(self, candidates: Sequence[str], golds: Sequence[str]) -> Tensor:
        """[candidates, golds], for stripped texts. One product serves a whole block of pairs."""
        known = self._embed([*golds, *candidates])

        def blocks(texts: Sequence[str]) -> list[tuple[Tensor, Rows]]:
            numbers = known.numbers_of(texts)
            found = by_length(known.lengths[numbers].tolist(), _BLOCK_TOKENS[self._device.type])
            return [(on_device(places, self._device), known.rows(numbers[places])) for places in found]

        raw = torch.zeros(len(candidates), len(golds), device=self._device)
        across = blocks(golds)
        for rows, left in blocks(candidates):
            for columns, right in across:
                cosines = torch.einsum("cid,gjd->cgij", left.vectors, right.vectors)
                raw[rows[:, None], columns] = greedy_f1(cosines, (left.counted[:, None], right.counted[None]))
        return self._rescaled(raw.cpu() * _are_written(candidates)[:, None] * _are_written(golds))

    @torch.inference_mode()
    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """Scores each (candidate, gold). Raw F is 0 if either is empty, and 1 if they are the same."""
        texts = np.array(list(map(str.strip, chain.from_iterable(pairs))), object).reshape(-1, 2)
        are_written = (texts != "").all(1)
        differ = np.flatnonzero(are_written & (texts[:, 0] != texts[:, 1]))
        raw = on_device(are_written.astype(np.float64), self._device)
        wanted = texts[differ].ravel().tolist()
        known = self._embed(wanted)
        numbers = known.numbers_of(wanted).reshape(-1, 2)
        for batch in by_length(known.lengths[numbers].max(1).tolist(), 4 * self._budget):
            left, right = map(known.rows, numbers[batch].T)
            scores = greedy_f1(left.vectors @ right.vectors.mT, (left.counted, right.counted))
            raw[on_device(differ[batch], self._device)] = scores.double()
        return list(self._rescaled(raw).tolist())


def _are_written(texts: Sequence[str]) -> Tensor:
    return torch.tensor(list(map(bool, texts)))
