"""Replacing a stock model's layers with ones that run faster on a CPU."""

import platform
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D


def fuse_activations(model: nn.Module) -> None:
    """Replaces GPT-2's GELU of eight tensor operations with torch's single one."""
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):
            model.set_submodule(name, nn.GELU(approximate="tanh"))


class _PackedLinear(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._is_transposed = type(layer) is Conv1D
        self.pack(layer.weight)
        self.bias = None if layer.bias is None else layer.bias.detach()

    def pack(self, weight: Tensor) -> None:
        """Packs a weight that is laid out as the stock layer's is."""
        weight = weight.T if self._is_transposed else weight
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 256)

    def unpacked(self) -> list[Tensor]:
        return [self._weight.to_dense()] if self.bias is None else [self._weight.to_dense(), self.bias]

    def forward(self, inputs: Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self.bias, "none", [], "")


class _HalfWeightLinear(nn.Module):
    """fp32 arithmetic on fp16 weights. A pass of a few rows waits on memory, so it takes under half the time."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        weight = layer.weight.T if type(layer) is Conv1D else layer.weight
        bias = None if layer.bias is None else layer.bias.detach()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.detach().contiguous(), bias)

    def forward(self, inputs: Tensor) -> Any:
        return torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed)


def pack_weights(model: nn.Module, halved: bool = False) -> None:
    """For inference on x86: lay weights out once, rather than in every product. `halved` ones cannot be updated."""
    weight = next(model.parameters())
    if not (weight.is_cpu and torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"):
        return
    if weight.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return
    halved = halved and weight.dtype == torch.float32 and torch.backends.quantized.engine in ("x86", "fbgemm")
    kind = _HalfWeightLinear if halved else _PackedLinear
    for name in [name for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)]:
        model.set_submodule(name, kind(model.get_submodule(name)))


def set_weight(layer: nn.Module, name: str, value: Tensor) -> None:
    """Sets a layer's weight, whether or not the layer has been packed."""
    if isinstance(layer, _PackedLinear) and name == "weight":
        layer.pack(value)
    else:
        getattr(layer, name).data.copy_(value)


def held_weights(model: nn.Module) -> Iterator[Tensor]:
    """Yields the model's parameters, and the weights that `pack_weights` took out of them."""
    yield from model.parameters()
    for module in model.modules():
        if isinstance(module, _PackedLinear):
            yield from module.unpacked()
