"""The arithmetic that a step needs, and the rate at which the hardware can do arithmetic."""

import time
from collections.abc import Callable
from typing import Any

import torch

from offrl.models.hardware import Hardware
from offrl.models.tokens.packing import Pack


def needed_operations(lm: Any, packed: Pack) -> float:
    """Forward and backward: each node once, attention to its ancestors alone, and logits only before a target."""
    config = lm.config
    embeddings = {id(module.weight) for module in lm.modules() if isinstance(module, torch.nn.Embedding)}
    trunk = sum(each.numel() for each in lm.base_model.parameters() if each.ndim == 2 and id(each) not in embeddings)
    attention = 2 * config.num_hidden_layers * config.hidden_size * int((packed.tree.depths + 1).sum())
    return 6.0 * (trunk * len(packed.tree) + attention + config.vocab_size * config.hidden_size * len(packed.nodes))


def seconds(hardware: Hardware, work: Callable[[], Any]) -> float:
    wait = torch.cuda.synchronize if hardware.is_gpu else torch.cpu.synchronize
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def milliseconds(work):
    """Processor time, the least of five."""
    times = []
    for _ in range(5):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return 1e3 * min(times)


def product_rate(hardware: Hardware, size: int | None = None) -> float:
    """Operations a second in the fastest of ten products of square matrices."""
    size = size or (8192 if hardware.is_gpu else 2048)
    left, right, out = torch.randn(3, size, size, device=hardware.device, dtype=hardware.dtype)
    return 2 * size**3 / min(seconds(hardware, lambda: torch.mm(left, right, out=out)) for _ in range(10))
