"""How much to run at once, and what to do when that proves too much."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from offrl.core.batching import by_length
from offrl.core.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")
_CPU_TOKENS = 2048
"""Products are no faster beyond this."""
_GPU_TOKENS = (512, 32768)
OUTPUT_LAYER_BYTES = 4 << 30
"""Kept aside on a GPU for chunks of logits."""
VLLM_WORKING_BYTES = 4 << 30
"""vLLM's room for activations, logits and CUDA graphs."""
SMALLEST_CACHE_BYTES = 2 << 30
_VLLM_ALONE = 0.85


def free_bytes(device: torch.device) -> int:
    """What a GPU has free, and what torch's allocator holds there unused."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def vllm_share(weight_bytes: int, gpu_bytes: int, shares_device: bool) -> float:
    """The share of a GPU that vLLM may take. Beside other roles, that is its weights, room to work, and a cache."""
    if not shares_device:
        return _VLLM_ALONE
    cache = max(SMALLEST_CACHE_BYTES, gpu_bytes // 10)
    return min(_VLLM_ALONE, (weight_bytes + VLLM_WORKING_BYTES + cache) / gpu_bytes)


def activation_bytes(config: Any, itemsize: int, training: bool, recompute: bool = False) -> int:
    """The bytes of activations for each node of a tree."""
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    # Norms stay in fp32, and tree attention keeps the keys and values that it gathers for each block.
    layer = itemsize * (26 * config.hidden_size + 4 * inner)
    kept = config.num_hidden_layers * (4 * config.hidden_size if recompute else layer) if training else 0
    return int(kept + layer * (2 if recompute or not training else 1))


def tokens_that_fit(config: Any, free: int, itemsize: int, training: bool, recompute: bool = False) -> int:
    """The pack size that fits: a power of two, so that a small change in free memory changes nothing."""
    fit = (free - OUTPUT_LAYER_BYTES) // activation_bytes(config, itemsize, training, recompute)
    return int(1 << (min(max(fit, _GPU_TOKENS[0]), _GPU_TOKENS[1]).bit_length() - 1))


def pack_budget(lm: Any, training: bool = False, recompute: bool = False, device: torch.device | None = None) -> int:
    """Tree nodes for one pass of a model that is already on its device, or is offloaded from `device`."""
    device = device or lm.device
    if device.type != "cuda":
        return _CPU_TOKENS
    # Gradients and Adam's two moments are allocated at the first step.
    later = 12 * sum(each.numel() for each in lm.parameters() if each.requires_grad) if training else 0
    config = lm.config.get_text_config()
    return tokens_that_fit(config, int(0.8 * free_bytes(device)) - later, lm.dtype.itemsize, training, recompute)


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


def in_batches(
    work: Callable[[Sequence[T]], list[R]], items: Sequence[T], lengths: Sequence[int], budget: int
) -> list[R]:
    """Each item's result, in order, from batches of nearly equal length that hold `budget` tokens."""
    results: dict[int, R] = {}
    for batch in by_length(lengths, budget):
        results.update(zip(batch, in_halves(work, [items[index] for index in batch], "text"), strict=True))
    return [results[index] for index in range(len(items))]


def too_little_memory(what: str) -> UserError:
    return UserError(f"The GPU has too little memory for a single {what}. Lower context.window or the model's size.")
