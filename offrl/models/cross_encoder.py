"""An encoder that reads a context with a response, and gives one logit."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel

from offrl.core.errors import UserError
from offrl.models.language_model import encoder_positions
from offrl.models.loading import POOLER, load_model, load_tokenizer
from offrl.models.network import part
from offrl.models.tokens.packing import padded
from offrl.models.tokens.pairs import PairRenderer, Window
from offrl.models.tokens.truncation import Strategy

_HEAD = "head.safetensors"


class _Head(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.classify = nn.Linear(size, 1)
        self.attend = nn.Sequential(nn.Linear(size, size), nn.Tanh(), nn.Linear(size, 1, bias=False))

    def forward(self, vectors: Tensor, counts: list[int], strategy: Strategy) -> Tensor:
        """[pairs] logits from the vectors of all their windows."""
        windows = pad_sequence(list(vectors.split(counts)), True)
        real = (torch.arange(max(counts)) < torch.tensor(counts)[:, None]).to(vectors.device)[:, :, None]
        if strategy.kind != "hierarchical":
            return _reduced(self.classify(windows).float(), real, strategy.combine)[:, 0]
        if strategy.pool == "attention":
            pooled = (self.attend(windows).where(real, -torch.inf).softmax(1) * windows).sum(1)
        else:
            pooled = _reduced(windows, real, strategy.pool)
        logits: Tensor = self.classify(pooled)[:, 0].float()
        return logits


def _reduced(values: Tensor, real: Tensor, how: str) -> Tensor:
    return values.where(real, -torch.inf).amax(1) if how == "max" else (values * real).sum(1) / real.sum(1)


class CrossEncoder(nn.Module):
    """An encoder that scores a chat and a reply together."""

    def __init__(self, source: str | Path, length: int, trained: bool = False) -> None:
        """`source` is a pretrained encoder or a selector. Unless `trained`, its pooler and head may be new."""
        super().__init__()
        self.encoder: Any = load_model(AutoModel, source, () if trained else (POOLER,), dtype=torch.float32)
        self._tokenizer = load_tokenizer(source)
        config = self.encoder.config
        if None in (self._tokenizer.cls_token_id, self._tokenizer.sep_token_id):
            raise UserError(f"{source} is not a BERT-style encoder: its tokenizer has no start and separator tokens.")
        most = encoder_positions(self.encoder)
        if length > most:
            raise UserError(f"{source} reads at most {most} tokens. Set `length` to that or less.")
        self.renderer = PairRenderer(self._tokenizer)
        self.head = _Head(config.hidden_size)
        if Path(source, _HEAD).is_file():
            self.head.load_state_dict(load_file(Path(source, _HEAD)))
        elif trained:
            raise UserError(f"The selector {source} lacks its {_HEAD}. Copy it again, or run its job again.")

    def vectors(self, windows: Sequence[Window]) -> Tensor:
        """[windows, D] the pooled first token, or the token itself where there is no pooler."""
        ids = padded([ids for ids, _ in windows], self.encoder.device)
        config = self.encoder.config
        inputs = {"input_ids": ids.where(ids >= 0, self._tokenizer.pad_token_id), "attention_mask": (ids >= 0).long()}
        places = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        if getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = (places >= ids.new_tensor([start for _, start in windows])[:, None]).long()
        if hasattr(config, "attention_window"):  # or the first token of a Longformer would see only its neighbours
            inputs["global_attention_mask"] = (places == 0).long()
        output = self.encoder(**inputs)
        pooled: Tensor = output.get("pooler_output", output.last_hidden_state[:, 0])
        return pooled

    def save(self, path: Path, weights: dict[str, Tensor]) -> None:
        self.encoder.save_pretrained(path, state_dict=part(weights, "encoder."))
        self._tokenizer.save_pretrained(path)
        save_file(part(weights, "head."), path / _HEAD)
