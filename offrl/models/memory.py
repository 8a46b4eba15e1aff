"""How much to run at once, and what to do when that proves too much."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from offrl.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")
_CPU_TOKENS = 2048
"""Products are no faster beyond this."""
_GPU_TOKENS = (512, 32768)
_OUTPUT_LAYER_BYTES = 4 << 30
"""Kept aside on a GPU for chunks of logits."""


def free_bytes(device: torch.device) -> int:
    """What a GPU has free, and what torch's allocator holds there unused."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def tokens_that_fit(config: Any, free: int, itemsize: int, training: bool) -> int:
    """A power of two, so that a small change in free memory leaves the packs as they were."""
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    # Norms stay in fp32, and tree attention keeps the keys and values that it gathers for each block.
    layer = itemsize * (26 * config.hidden_size + 4 * inner)
    fit = (free - _OUTPUT_LAYER_BYTES) // (layer * (config.num_hidden_layers + 1 if training else 2))
    return int(1 << (min(max(fit, _GPU_TOKENS[0]), _GPU_TOKENS[1]).bit_length() - 1))


def pack_budget(lm: Any, training: bool = False) -> int:
    """Tree nodes for one pass of a model that is already on its device."""
    if lm.device.type != "cuda":
        return _CPU_TOKENS
    # Gradients and Adam's two moments are allocated at the first step.
    later = 12 * sum(each.numel() for each in lm.parameters() if each.requires_grad) if training else 0
    return tokens_that_fit(lm.config, int(0.8 * free_bytes(lm.device)) - later, lm.dtype.itemsize, training)


def in_halves(work: Callable[[Sequence[T]], list[R]], items: Sequence[T], what: str) -> list[R]:
    """`work(items)`, or its results for each half if that runs out of memory. `what` names one item."""
    try:
        return work(items)
    except torch.OutOfMemoryError:
        pass  # the traceback holds the failed pass's tensors, so the retry must be outside this block
    if len(items) == 1:
        raise too_little_memory(what)
    log.debug("Out of memory on a batch of %d, which is split", len(items))
    middle = len(items) // 2
    return in_halves(work, items[:middle], what) + in_halves(work, items[middle:], what)


def too_little_memory(what: str) -> UserError:
    return UserError(f"The GPU has too little memory for a single {what}. Lower context.window or the model's size.")
