"""BERTScore (Zhang et al. 2020): baseline-rescaled F1, without IDF."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoTokenizer

from offrl.corpus.batching import by_length
from offrl.errors import UserError
from offrl.models.hardware import Hardware, pack_weights
from offrl.models.language_model import encoder_positions, pretrained
from offrl.models.memory import in_halves, pack_budget
from offrl.rewards.encoders import Encoder

_MAX_TOKENS = 512
_CPU_BATCH_TOKENS = 768
"""Small, so that a batch's texts are of nearly one length."""
_BLOCK_TOKENS = 1024
_CPU_CACHE_BYTES = 500 << 20
_CACHED_TEXTS = 30_000
"""With a small encoder, an entry's bookkeeping outweighs its vectors."""


@dataclass(frozen=True)
class Embedded:
    """A text's token embeddings."""

    vectors: Tensor
    """[tokens, D], of unit length."""
    counted: Tensor
    """[tokens] false for the encoder's own start and end tokens, which are match targets only."""


def greedy_f1(cosines: Tensor, counted: tuple[Tensor, Tensor]) -> Tensor:
    """Raw F from cosines [..., candidate tokens, gold tokens], with padding at -1 or below."""
    precision, recall = (
        cosines.amax(axis).where(mask, 0).sum(-1) / mask.sum(-1) for axis, mask in zip((-1, -2), counted, strict=True)
    )
    return (2 * precision * recall / (precision + recall)).nan_to_num(0)


class BertScore:
    """BERTScore (Zhang et al. 2020), which embeds each distinct text once."""

    def __init__(self, encoder: Encoder, hardware: Hardware, cache_bytes: int | None = None) -> None:
        config = pretrained(AutoConfig, encoder.name)
        if encoder.layer > config.num_hidden_layers:
            raise UserError(
                f"The encoder {encoder.name} has {config.num_hidden_layers} layers, so no layer {encoder.layer}."
            )
        config.num_hidden_layers = encoder.layer
        self._model = pretrained(AutoModel, encoder.name, config=config, dtype=hardware.dtype).to(hardware.device)
        pack_weights(self._model)
        self._tokenizer = pretrained(AutoTokenizer, encoder.name, split_special_tokens=True)
        self._limit = min(_MAX_TOKENS, encoder_positions(self._model))
        self._baseline = encoder.baseline
        self._device = hardware.device
        self._budget = pack_budget(self._model) if hardware.is_gpu else _CPU_BATCH_TOKENS
        self._cache: OrderedDict[str, Embedded] = OrderedDict()
        self._room = cache_bytes or hardware.spare_bytes(_CPU_CACHE_BYTES)

    def tokenise(self, texts: Sequence[str]) -> tuple[list[list[int]], list[list[int]]]:
        """Ids, and which of them the encoder added. The space makes a first word look like any other."""
        options = {"truncation": True, "max_length": self._limit, "return_special_tokens_mask": True}
        found = self._tokenizer([f" {text}" for text in texts], **options)
        return found["input_ids"], found["special_tokens_mask"]

    def _embed(self, wanted: Iterable[str]) -> None:
        texts = [text for text in wanted if text not in self._cache]
        if not texts:
            return
        ids, added = self.tokenise(texts)

        def encode(batch: Sequence[int]) -> list[Tensor]:
            tokens = pad_sequence([torch.tensor(ids[index]) for index in batch], True, -1).to(self._device)
            padded = tokens.where(tokens >= 0, self._tokenizer.pad_token_id or 0)
            hidden = self._model(input_ids=padded, attention_mask=tokens >= 0).last_hidden_state
            return list(F.normalize(hidden.float(), dim=2))

        for batch in by_length(list(map(len, ids)), self._budget):
            for index, vectors in zip(batch, in_halves(encode, batch, "text"), strict=True):
                entry = Embedded(vectors[: len(ids[index])].clone(), torch.tensor(added[index]) == 0)
                self._cache[texts[index]] = entry
                self._room -= entry.vectors.nbytes

    def _padded(self, texts: Sequence[str]) -> tuple[Tensor, Tensor, Tensor]:
        entries = [self._cache[text] for text in texts]
        vectors = pad_sequence([entry.vectors for entry in entries], True)
        return vectors, vectors.any(2), pad_sequence([entry.counted for entry in entries], True).to(self._device)

    def _raw(self, pairs: list[tuple[str, str]]) -> dict[tuple[str, str], float]:
        texts = dict.fromkeys(text for pair in pairs for text in pair)
        self._embed(texts)
        raw: dict[tuple[str, str], float] = {}
        lengths = [max(len(self._cache[text].counted) for text in pair) for pair in pairs]
        for batch in by_length(lengths, 4 * self._budget):
            chosen = [pairs[index] for index in batch]
            (left, in_left, counted_left), (right, in_right, counted_right) = map(
                self._padded, zip(*chosen, strict=True)
            )
            cosines = (left @ right.mT).where(in_left[:, :, None] & in_right[:, None], -1)
            raw.update(zip(chosen, greedy_f1(cosines, (counted_left, counted_right)).tolist(), strict=True))
        self._trim(texts)
        return raw

    def _trim(self, used: Iterable[str]) -> None:
        for text in used:
            self._cache.move_to_end(text)
        while self._room < 0 or len(self._cache) > _CACHED_TEXTS:
            self._room += self._cache.popitem(last=False)[1].vectors.nbytes

    def _blocks(self, texts: Sequence[str]) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """The places of texts of like length, and those texts padded."""
        found = by_length([len(self._cache[text].counted) for text in texts], _BLOCK_TOKENS)
        return [(torch.tensor(places), *self._padded([texts[place] for place in places])) for places in found]

    @torch.inference_mode()
    def table(self, candidates: Sequence[str], golds: Sequence[str]) -> Tensor:
        """[candidates, golds], for stripped texts. One product serves a whole block of pairs."""
        texts = dict.fromkeys([*golds, *candidates])
        self._embed(texts)
        raw = torch.zeros(len(candidates), len(golds))
        across = self._blocks(golds)
        for rows, left, in_left, counted_left in self._blocks(candidates):
            for columns, right, in_right, counted_right in across:
                cosines = torch.einsum("cid,gjd->cgij", left, right)
                cosines = cosines.where(in_left[:, None, :, None] & in_right[None, :, None], -1)
                scores = greedy_f1(cosines, (counted_left[:, None], counted_right[None]))
                raw[rows[:, None], columns] = scores.cpu()
        self._trim(texts)
        raw[[not text for text in candidates]] = raw[:, [not text for text in golds]] = 0
        return (raw - self._baseline) / (1 - self._baseline)

    @torch.inference_mode()
    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """For each (candidate, gold). Raw F is 0 if either is empty."""
        stripped = [(candidate.strip(), gold.strip()) for candidate, gold in pairs]
        raw = self._raw([pair for pair in dict.fromkeys(stripped) if all(pair) and pair[0] != pair[1]])
        return [(raw.get(pair, float(all(pair))) - self._baseline) / (1 - self._baseline) for pair in stripped]
