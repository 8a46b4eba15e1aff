"""Gated delta-rule layers (Yang et al. 2025), such as Qwen3.5's, as attention over a token's ancestors.

The layer's state after token i is the sum, over its ancestors j, of exp(G_i - G_j) k_j u_j^T. G is the log of the decay
since the root, and u_j is what token j wrote. So (k, u, G) can be kept for each node as keys and values are, and trees,
beams and the server's cache need no copy of a state. The tree-recurrence package forks states, which needs a GPU's
kernels; without them it runs every path again, and it does not decode.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_FASTEST_DECAY = -30.0
"""A bound on the log of the decay. Nothing that fp32 can see outlasts it, and a bound keeps the sums precise."""
_adapted: set[str] = set()


@dataclass(frozen=True)
class DeltaInputs:
    """One layer's inputs for some tokens, as [tokens, heads, …] in fp32."""

    query: Tensor
    key: Tensor
    value: Tensor
    decay: Tensor
    """The log of the share of the state that the token keeps."""
    strength: Tensor

    def __getitem__(self, rows: slice) -> "DeltaInputs":
        return DeltaInputs(*(part[rows] for part in vars(self).values()))

    def no_memories(self) -> Tensor:
        """An empty list in the layout that `delta_rule` returns: key, write, decay, and decay since the root."""
        return self.key.new_zeros(0, self.key.shape[1], self.key.shape[2] + self.value.shape[2] + 2)


def _faded(products: Tensor, totals: Tensor, earlier: Tensor, visible: Tensor) -> Tensor:
    """[heads, 2, rows, keys] products, less the decay between each key and each row."""
    decay = (totals[:, :, None] - earlier[:, None]).clamp(2 * _FASTEST_DECAY, 0).exp() * visible
    return products.unflatten(1, (2, -1)) * decay[:, None]


def delta_rule(new: DeltaInputs, past: Tensor, sees_past: Tensor, sees_new: Tensor) -> tuple[Tensor, Tensor]:
    """The new tokens' outputs, and their memories.

    `past` has the memories of earlier tokens. `sees_past` [new, past] and `sees_new` [new, new] are 1 for a token's
    ancestors and itself, and otherwise 0. An ancestor comes before its descendants.
    """
    with torch.autocast(past.device.type, enabled=False):
        sizes = [new.key.shape[2], new.value.shape[2], 1, 1]
        past_keys, past_writes, past_decays, past_totals = past.transpose(0, 1).split(sizes, 2)
        query, key, value = (part.transpose(0, 1) for part in (new.query, new.key, new.value))
        totals = past_decays[:, :, 0] @ sees_past.T + new.decay.T @ sees_new.T
        readers = torch.cat([key * new.strength.T[:, :, None], query], 1)

        # A token writes its value, less what the state already recalls for its key.
        on_past = _faded(readers @ past_keys.mT, totals, past_totals[:, :, 0], sees_past)
        recalled, read = (on_past.flatten(1, 2) @ past_writes).chunk(2, 1)
        overlaps, on_new = _faded(readers @ key.mT, totals, totals, sees_new).unbind(1)
        wanted = value * new.strength.T[:, :, None] - recalled
        writes = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
        memories = torch.cat([key, writes, new.decay.T[:, :, None], totals[:, :, None]], 2)
        return (read + on_new @ writes).transpose(0, 1), memories.transpose(0, 1)


def _convolve(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **options: Any
) -> Tensor:
    """The short causal convolution, where each token reads its own path. `inputs` is [1, channels, tokens]."""
    recent = options["layout"].recent(options["layer"], inputs[0].T.contiguous(), weight.shape[1])
    mixed = recent[0] * weight[:, -1]
    for back in range(1, len(recent)):
        mixed = torch.addcmul(mixed, recent[back], weight[:, -1 - back].contiguous())
    mixed = mixed if bias is None else mixed + bias
    activated: Tensor = getattr(nn.functional, activation)(mixed) if activation else mixed
    return activated.to(inputs.dtype).T[None]


def _recur(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any) -> tuple[Tensor, None]:
    queries, keys = (part[0].float() for part in (query, key))
    queries, keys = (part * (part.square().sum(2, keepdim=True) + 1e-6).rsqrt() for part in (queries, keys))
    decay = g[0].float().clamp(min=_FASTEST_DECAY)
    inputs = DeltaInputs(queries * keys.shape[2] ** -0.5, keys, value[0].float(), decay, beta[0].float())
    return options["layout"].recur(options["layer"], inputs).to(query.dtype)[None], None


def _under_a_layout(ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **options: (ours if "layout" in options else stock)(*arguments, **options)


def _name_layer(mixer: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return arguments, options | {"layer": mixer.layer_idx} if "layout" in options else options


def adapt_linear_attention(lm: nn.Module) -> None:
    """Makes the model's gated delta-rule layers follow a layout when they are given one.

    transformers has no registry for these as it has for attention, so two functions of the model's module are wrapped.
    """
    mixers = [module for module in lm.modules() if type(module).__name__.endswith("GatedDeltaNet")]
    for mixer in mixers:
        mixer.register_forward_pre_hook(_name_layer, with_kwargs=True)
        module = sys.modules[type(mixer).__module__]
        if module.__name__ not in _adapted:
            _adapted.add(module.__name__)
            for name, ours in (("causal_conv1d_fn", _convolve), ("torch_chunk_gated_delta_rule", _recur)):
                if hasattr(module, name):  # otherwise the comparison at load leaves the model on flat rows
                    setattr(module, name, _under_a_layout(ours, getattr(module, name)))
