"""An encoder's token embeddings for many texts, which it reads end to end with no padding."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from offrl.models.attention import AttentionRule, follow_layouts
from offrl.models.fast_paths import proven
from offrl.models.spans import Spans, can_fuse_attention
from offrl.models.tokens.packing import on_device, padded


def ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Every range(start, start + length), end to end."""
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())


class _TextLayout:
    """Texts end to end. A token sees all of its own text, and no other."""

    def __init__(self, lengths: NDArray[np.int64], device: torch.device) -> None:
        self._lengths = lengths
        self._device = device
        self.positions = ranges(np.zeros_like(lengths), lengths)

    @cached_property
    def _spans(self) -> Spans:
        ends = self._lengths.cumsum()
        starts, ends = (np.repeat(edges, self._lengths) for edges in (ends - self._lengths, ends))
        return Spans.of(starts, ends, self.positions, self._device)

    @cached_property
    def _runs(self) -> list[tuple[int, int]]:
        """The number of texts, and their length, in each run of equal ones."""
        firsts = np.flatnonzero(np.diff(self._lengths, prepend=0))
        counts = np.diff(firsts, append=len(self._lengths))
        return list(zip(counts.tolist(), self._lengths[firsts].tolist(), strict=True))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        if rule.window:
            raise ValueError("its attention has a window")
        if can_fuse_attention(query, key, value, rule):
            return self._spans.attend(query, key, value, rule)
        sizes = [count * length for count, length in self._runs]
        outputs = []
        for shape, *parts in zip(self._runs, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
            queries, keys, values = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
            output = F.scaled_dot_product_attention(queries, keys, values, scale=rule.scale)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs)


class TextEncoder:
    """A stock encoder. One whose results differ without padding, such as DeBERTa, runs on padded rows."""

    def __init__(self, model: Any, pad: int) -> None:
        self.model = model
        self._pad = pad
        stock = model.config._attn_implementation

        @torch.inference_mode()
        def compare() -> tuple[list[Tensor], list[Tensor]]:
            texts = [[5, 6, 7, 8, 9], [9, 8, 7], [4, 5, 6]]
            expected = self._on_padded_rows(texts)
            follow_layouts(model)
            if model.config._attn_implementation == stock:  # in bf16, the tolerance could hide this
                raise ValueError("its attention cannot be replaced")
            return [self._end_to_end(texts)], [expected]

        case = model.name_or_path, model.config.num_hidden_layers
        self.is_unpadded = proven("unpadded encoding", case, model.get_input_embeddings().weight, compare)
        if self.is_unpadded:
            follow_layouts(model)
        else:
            model.set_attn_implementation(stock)

    def _on_padded_rows(self, texts: Sequence[Sequence[int]]) -> Tensor:
        tokens = padded(texts, self.model.device)
        output = self.model(input_ids=tokens.where(tokens >= 0, self._pad), attention_mask=tokens >= 0)
        hidden: Tensor = output.last_hidden_state[tokens >= 0]
        return hidden

    def _end_to_end(self, texts: Sequence[Sequence[int]]) -> Tensor:
        device = self.model.device
        layout = _TextLayout(np.fromiter(map(len, texts), np.int64), device)
        tokens = on_device(np.fromiter(chain.from_iterable(texts), np.int64), device)[None]
        positions = on_device(layout.positions + first_position(self.model), device)[None]
        hidden: Tensor = self.model(input_ids=tokens, position_ids=positions, layout=layout).last_hidden_state[0]
        return hidden

    def __call__(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """[tokens, D] for all the texts' tokens in order. Texts sorted by length are fastest."""
        return self._end_to_end(texts) if self.is_unpadded else self._on_padded_rows(texts)


def first_position(encoder: Any) -> int:
    """An encoder's first position id, which for RoBERTa is just past its padding id."""
    return int(getattr(getattr(encoder, "embeddings", None), "padding_idx", -1)) + 1
