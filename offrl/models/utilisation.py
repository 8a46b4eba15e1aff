"""How much of a device a process is using."""

import resource
import sys
import time
from functools import cache

import torch
from torch import nn

_SIDE = {"cpu": 512, "cuda": 8192}


def memory_gb(device: torch.device) -> float:
    """What torch holds of a GPU, or the most that the process has held of the machine."""
    if device.type == "cuda":
        return float(torch.cuda.memory_reserved(device)) / 1e9
    unit = 1 if sys.platform == "darwin" else 1024  # not psutil, since the GPU tests run without it
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Measures the device's FLOPS on one large product, so that no table of devices is needed."""
    side = _SIDE[device.type]
    matrix = torch.arange(side * side, device=device).view(side, side).sin().to(dtype)
    times = []
    for _ in range(4):
        began = time.perf_counter()
        float((matrix @ matrix.T)[0, 0])  # waits for a GPU
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)


def training_flops(trunk: nn.Module) -> float:
    """FLOPs for each token: forward, backward from the first trained weight on, and the weights' gradients."""
    flops = 0.0
    reached = False
    for module in trunk.modules():
        for parameter in module.parameters(recurse=False):
            reached = reached or parameter.requires_grad
            if parameter.ndim > 1 and not isinstance(module, nn.Embedding):
                flops += 2 * parameter.numel() * (1 + reached + parameter.requires_grad)
    return flops
