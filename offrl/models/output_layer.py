"""A layer as wide as the vocabulary, computed a chunk of states at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from offrl.models.fast_paths import has_kernels, noise, padded_vocabulary, proven
from offrl.models.tokens.packing import on_device

_CHUNK = {"cpu": 1 << 24, "cuda": 1 << 28}
"""Logits in one chunk."""
_KEPT_CHUNKS = 8
"""This many chunks are kept for the backward pass; any more are computed again."""

Reduce = Callable[[Tensor, slice], Tensor]
"""From a chunk's logits [chunk, V] and its place among the states, to a few numbers for each state."""


@dataclass(frozen=True)
class VocabSample:
    """A sample of the vocabulary that stands in for all of it."""

    ids: Tensor
    """Sorted, and holding every target."""
    log_weights: Tensor
    """How many entries each one stands for."""


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its output layer's result. Granite and Cohere scale it, and Gemma limits it softly."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, lm: Any) -> "LogitRule":
        config = vars(lm.config.get_text_config())
        scale = (config.get("logit_scale") or 1.0) / (config.get("logits_scaling") or 1.0)
        return cls(scale, config.get("final_logit_softcapping"))

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return self.cap * (logits / self.cap).tanh() if self.cap else logits


def chunks(hidden: Tensor, width: int) -> list[slice]:
    step = max(1, _CHUNK[hidden.device.type] // width)
    return [slice(start, start + step) for start in range(0, len(hidden), step)]


def _plain_softmax(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Unnormalised probabilities, their sums, and the log of the true normaliser."""
    logits = logits.float()
    peak = logits.amax(1, keepdim=True)
    # The floor keeps denormal numbers, which processors handle very slowly, out of the backward products.
    mass = logits.sub_(peak).clamp_(min=-50).exp_()
    total = mass.sum(1)
    return mass, total, peak[:, 0] + total.log()


def _fused_softmax(logits: Tensor, vocabulary: int) -> tuple[Tensor, Tensor, Tensor]:
    """`_plain_softmax` for padded logits, by one kernel that leaves the probabilities in their place."""
    from offrl.models.kernels.logits import softmax_in_place

    normaliser = softmax_in_place(logits, vocabulary)
    return logits, torch.ones_like(normaliser), normaliser


def _fuses_softmax(hidden: Tensor) -> bool:
    def compare() -> tuple[list[Tensor], list[Tensor]]:
        logits = 3 * noise(hidden, 3, 5000)
        found, _, normaliser = _fused_softmax(padded_vocabulary(logits, 1), 5000)
        return [found, normaliser], [padded_vocabulary(logits.float().softmax(1), 1), logits.float().logsumexp(1)]

    return has_kernels(hidden.device) and proven("the fused loss", (), hidden, compare)


class _LogNormaliser(torch.autograd.Function):
    """logsumexp(hidden @ weight.T + bias), with the softmax turned into its gradient in place."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, keep: int, softmax: Any) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.softmax = softmax
        ctx.kept = {}
        parts = []
        for index, chunk in enumerate(chunks(hidden, len(weight))):
            mass, total, normaliser = softmax(F.linear(hidden[chunk], weight.to(hidden.dtype), bias))
            parts.append(normaliser)
            if index < keep:
                ctx.kept[index] = mass, total
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None, None]:
        hidden, weight, bias = ctx.saved_tensors
        weight = weight.to(hidden.dtype)
        to_hidden = torch.empty_like(hidden)
        to_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        to_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for index, chunk in enumerate(chunks(hidden, len(weight))):
            mass, total = ctx.kept.pop(index, None) or ctx.softmax(F.linear(hidden[chunk], weight, bias))[:2]
            mass = mass.to(hidden.dtype)
            scale = (upstream[chunk] / total)[:, None]
            to_hidden[chunk] = (mass @ weight) * scale
            if to_weight is not None:
                to_weight.addmm_(mass.T, (hidden[chunk] * scale).to(hidden.dtype))
            if to_bias is not None:
                to_bias += scale[:, 0].to(mass.dtype) @ mass
        return to_hidden, to_weight, to_bias, None, None


def _log_normaliser(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    softmax: Any = _plain_softmax
    if _fuses_softmax(hidden):
        softmax = partial(_fused_softmax, vocabulary=len(weight))
        weight = padded_vocabulary(weight)
        bias = None if bias is None else padded_vocabulary(bias)
    keep = _KEPT_CHUNKS if torch.is_grad_enabled() else 0
    normaliser: Tensor = _LogNormaliser.apply(hidden, weight, bias, keep, softmax)
    return normaliser


def at_targets(hidden: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, target: Tensor) -> Tensor:
    """[T] outputs for the targets alone, with nothing vocabulary-wide computed."""
    values = (hidden.index_select(0, state).float() * weight.index_select(0, target).float()).sum(1)
    return values if bias is None else values + bias[target]


def restrict(weight: Tensor, bias: Tensor | None, vocab_sample: VocabSample | None) -> tuple[Tensor, Tensor | None]:
    if vocab_sample is None:
        return weight, bias
    return weight.index_select(0, vocab_sample.ids), None if bias is None else bias[vocab_sample.ids]


def reduce_chunks(hidden: Tensor, weight: Tensor, bias: Tensor | None, reduce: Reduce) -> Tensor:
    """Apply `reduce` to every chunk's logits, which the backward pass computes again rather than keeps."""

    def one(part: Tensor, chunk: slice) -> Tensor:
        return reduce(F.linear(part, weight, bias).float(), chunk)

    return torch.cat([checkpoint(one, hidden[c], c, use_reentrant=False) for c in chunks(hidden, len(weight))])


class OutputLayer(nn.Module):
    """The language model's output weights as a module of their own, so that ZeRO-3 gathers them."""

    def __init__(self, layer: Any, rule: LogitRule) -> None:
        super().__init__()
        self.rule = rule
        adapted = getattr(layer, "token_adapter", None)  # under LoRA, the markers' rows are a parameter apart
        stock = adapted.base_layer if adapted else layer
        self.weight = stock.weight
        self.bias = stock.bias
        self.rows = adapted.trainable_tokens_delta["default"] if adapted else None
        self._row_ids = adapted.token_indices["default"] if adapted else []

    def forward(
        self,
        hidden: Tensor,
        state: Tensor,
        target: Tensor,
        temperature: float = 1.0,
        vocab_sample: VocabSample | None = None,
        reduce: Reduce | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Log-probabilities [T], and what `reduce` makes of each state's logits."""
        weight = self.weight
        if self.rows is not None:
            weight = weight.index_copy(0, on_device(self._row_ids, target.device), self.rows.to(weight.dtype))
        weight, bias = restrict(weight, self.bias, vocab_sample)
        if torch.is_autocast_enabled(hidden.device.type):
            hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
        if vocab_sample is not None:
            target = torch.searchsorted(vocab_sample.ids, target)
        if self.rule.cap:
            return self._capped(hidden, weight, bias, state, target, temperature, vocab_sample, reduce)
        temperature /= self.rule.scale
        if temperature != 1:
            hidden = hidden / temperature
            bias = None if bias is None else bias / temperature
        if vocab_sample is not None:
            bias = vocab_sample.log_weights if bias is None else bias + vocab_sample.log_weights
        if hidden.dtype != torch.float32:
            # Softmax ignores a shift, and GPT-2's logits sit near -100, where bf16 steps by 0.5.
            weight = weight - weight.detach().mean(0)
        weight = weight.to(hidden.dtype)
        bias = None if bias is None else bias.to(hidden.dtype)
        logprobs = at_targets(hidden, weight, bias, state, target) - _log_normaliser(hidden, weight, bias)[state]
        return logprobs, reduce_chunks(hidden, weight, bias, reduce) if reduce else None

    def _capped(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        state: Tensor,
        target: Tensor,
        temperature: float,
        vocab_sample: VocabSample | None,
        reduce: Reduce | None,
    ) -> tuple[Tensor, Tensor | None]:
        """The forward pass under a soft cap, into which the temperature and the sample's weights cannot be folded."""
        log_weights = vocab_sample.log_weights if vocab_sample else hidden.new_zeros(len(weight), dtype=torch.float32)
        weight = weight.to(hidden.dtype)
        bias = None if bias is None else bias.to(hidden.dtype)

        def over_states(function: Reduce) -> Tensor:
            def of_raw(raw: Tensor, chunk: slice) -> Tensor:
                return function(self.rule(raw) / temperature + log_weights, chunk)

            return reduce_chunks(hidden, weight, bias, of_raw)

        normaliser = over_states(lambda logits, _: logits.logsumexp(1))
        logits = self.rule(at_targets(hidden, weight, bias, state, target)) / temperature + log_weights[target]
        return logits - normaliser[state], over_states(reduce) if reduce else None
