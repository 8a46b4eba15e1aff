"""Running a stock transformers model on a flat list of tokens, where a layout decides what each one sees."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from offrl.models.linear_attention import DeltaInputs

_IMPLEMENTATION = "offrl_tree"


@dataclass(frozen=True)
class AttentionRule:
    """How one layer attends, as the stock model states it."""

    scale: float
    dropout: float = 0.0
    window: int | None = None
    """A token sees this many positions, its own included."""
    cap: float | None = None
    """Gemma 2's soft limit on scores."""
    sinks: Tensor | None = None
    """For each head, the score of a key that has no value, as in gpt-oss."""

    @property
    def reach(self) -> int:
        """The window as a kernel takes it."""
        return self.window or 1 << 30

    def capped(self, scores: Tensor) -> Tensor:
        return self.cap * (scores / self.cap).tanh() if self.cap else scores

    def within_window(self, mask: Tensor, distances: Callable[[], Tensor]) -> Tensor:
        """Applies the window to an additive `mask`. `distances` gives how far each key lies before its query."""
        return torch.where(distances() < self.window, mask, -torch.inf) if self.window else mask

    def softmax(self, scores: Tensor, heads: tuple[int, ...]) -> Tensor:
        """Softmax over the last axis, with any sinks. `heads` is the shape that lines them up with `scores`."""
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.to(scores.dtype).view(heads).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


class Layout(Protocol):
    """How the tokens of one pass relate to each other and to earlier ones. A model's layers call it to mix tokens."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """Softmax attention. The tensors are [tokens, heads, head size]."""

    def recent(self, layer: int, inputs: Tensor, count: int) -> list[Tensor]:
        """`inputs`, then those of each token's parent, and so on, `count` in all. Zeros stand before a root."""

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        """The gated delta rule along each token's path."""


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    layer: Any = getattr(module, "layer_idx", None)
    rule = AttentionRule(scaling or query.shape[2] ** -0.5, dropout, sliding_window, softcap, s_aux)
    return layout.attend(layer, query, key, value, rule).unsqueeze(0), None


def follow_layouts(model: Any) -> None:
    """Makes a stock model's attention call the layout that each pass is given."""
    from transformers import AttentionInterface  # it takes seconds, and a job's schema imports this module

    AttentionInterface.register(_IMPLEMENTATION, _attention)
    model.set_attn_implementation(_IMPLEMENTATION)


def run_trunk(trunk: nn.Module, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    """Last hidden states [N, D] for a flat list of tokens."""
    output = trunk(input_ids=tokens[None], position_ids=positions[None], use_cache=False, layout=layout)
    hidden: Tensor = output.last_hidden_state.squeeze(0)
    return hidden


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rule: AttentionRule) -> Tensor:
    """Attention over [batch, tokens, heads, head size], with an additive mask of [batch, 1, queries, keys]."""
    groups = query.shape[2] // key.shape[2]
    is_unfused = bool(rule.cap) or rule.sinks is not None  # no kernel of torch's has these
    if groups > 1 and (is_unfused or not query.is_cpu):  # its GPU kernel that takes a mask has no grouped heads
        key = key.repeat_interleave(groups, 2)
        value = value.repeat_interleave(groups, 2)
    query, key, value = (part.to(value.dtype).transpose(1, 2) for part in (query, key, value))
    if is_unfused:
        weights = rule.softmax(rule.capped((query @ key.mT).float() * rule.scale) + mask, (-1, 1, 1))
        return (F.dropout(weights.to(value.dtype), rule.dropout) @ value).transpose(1, 2)
    is_grouped = query.shape[1] > key.shape[1]
    output = F.scaled_dot_product_attention(
        query, key, value, mask.to(value.dtype), rule.dropout, scale=rule.scale, enable_gqa=is_grouped
    )
    return output.transpose(1, 2)


def additive(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf)
