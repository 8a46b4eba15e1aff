"""Counting a stock model's weights without loading them, and recomputing its layers in the backward pass."""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from offrl.models.hub import trusts_remote_code


def skeleton(config: Any, loader: Any = AutoModelForCausalLM) -> Any:
    """A model of its real shape that holds no memory."""
    with torch.device("meta"):
        return loader.from_config(copy.deepcopy(config), trust_remote_code=trusts_remote_code())


def parameter_count(config: Any, loader: Any = AutoModelForCausalLM) -> int:
    return sum(parameter.numel() for parameter in skeleton(config, loader).parameters())


def recompute_layers(model: nn.Module) -> None:
    """Keep only each layer's input for the backward pass, which computes the rest again."""
    for layer in (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)):
        # ZeRO-3 empties a frozen weight between the two passes, which the check would take for a fault.
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, determinism_check="none")
