"""How much of a device a process is using."""

import time
from functools import cache

import psutil
import torch
from torch import nn

_SIDE = {"cpu": 512, "cuda": 8192}


def memory_gb(device: torch.device) -> float:
    """What torch holds of a GPU, or the process of the machine."""
    return (
        float(torch.cuda.memory_reserved(device) if device.type == "cuda" else psutil.Process().memory_info().rss) / 1e9
    )


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Measured on one large product, so that no table of devices is needed."""
    side = _SIDE[device.type]
    matrix = torch.arange(side * side, device=device).view(side, side).sin().to(dtype)
    times = []
    for _ in range(4):
        began = time.perf_counter()
        float((matrix @ matrix.T)[0, 0])  # waits for a GPU
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)


def training_flops(trunk: nn.Module) -> float:
    """For each token, in the layers' products: forward, backward from the first trained weight on, and its gradient."""
    flops = 0.0
    reached = False
    for module in trunk.modules():
        for parameter in module.parameters(recurse=False):
            reached = reached or parameter.requires_grad
            if parameter.ndim > 1 and not isinstance(module, nn.Embedding):
                flops += 2 * parameter.numel() * (1 + reached + parameter.requires_grad)
    return flops
