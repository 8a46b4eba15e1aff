"""What this process's hardware can do, and how to get the most from it."""

import ctypes
import gc
import os
import platform
from dataclasses import dataclass

import torch

from offrl.core.errors import UserError
from offrl.models.memory import free_bytes

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@dataclass(frozen=True)
class Hardware:
    """A device, and the precision to compute in."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def detect(cls, precision: str = "auto", use_gpu: bool = True) -> "Hardware":
        """Picks the device and type. `auto` is bf16 only with native support, since emulation is much slower."""
        if use_gpu and torch.cuda.is_available():
            device = torch.device("cuda", torch.cuda.current_device())
            # cuDNN's attention plans each new shape for up to a second, and trees come in hundreds of shapes.
            torch.backends.cuda.enable_cudnn_sdp(False)
            fast = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            device = torch.device("cpu")
            fast = torch.cpu._is_avx512_bf16_supported()
        return cls(device, torch.bfloat16 if precision == "bf16" or (precision == "auto" and fast) else torch.float32)

    @classmethod
    def named(cls, device: str, precision: str) -> "Hardware":
        """The hardware for `device`, which is auto, cpu, cuda or cuda:N."""
        if not device.startswith("cuda"):
            return cls.detect(precision, device == "auto")
        index = int(device.partition(":")[2] or 0)
        if index >= torch.cuda.device_count():
            raise UserError(f"device: there is no {device}; torch sees {torch.cuda.device_count()} GPU(s) here.")
        with torch.cuda.device(index):
            return cls.detect(precision)

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    def spare_bytes(self, on_cpu: int, held: int = 0) -> int:
        """Working memory for one role: a third of what a GPU has free or it has `held`, since roles may share it."""
        return (free_bytes(self.device) + held) // 3 if self.is_gpu else on_cpu


CPU = Hardware(torch.device("cpu"), torch.float32)


def tune_process(threads: int, kernels: int = 32) -> None:
    """Tunes threads, caches and the allocator. Call it in our own processes, before they load a model."""
    # oneDNN would keep a kernel for each of 1,024 batch shapes, and grow by hundreds of MB as rare ones turn up.
    os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY=str(kernels), LRU_CACHE_CAPACITY=str(kernels))
    # Sharp attention leaves denormal numbers, which are very slow. Threads that start later inherit the setting.
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    gc.set_threshold(20_000)  # each full collection walks the million objects that torch and transformers hold
    if platform.libc_ver()[0] == "glibc":
        # Keep freed blocks: mapping and zeroing them again for every tensor costs as much as the arithmetic.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never: a training step frees gigabytes at once


def release_memory() -> None:
    """Returns freed blocks to the system, since a heap that keeps them fragments and grows."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
