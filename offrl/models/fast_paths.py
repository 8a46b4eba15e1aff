"""Whether a fast path may be used. Each is compared with its plain twin when it first meets a model and a device."""

import logging
import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor

log = logging.getLogger(__name__)

VOCABULARY_STEP = 128
"""Tensor cores need a product's sides to be multiples of 8, and are fastest on whole tiles."""

ATTENTION_BLOCK = 64
Comparison = Callable[[], tuple[Sequence[Tensor], Sequence[Tensor]]]
"""Runs a tiny case, and returns the fast path's results and the plain path's."""

outcomes: dict[tuple[str, Hashable], str | None] = {}
"""For each fast path and case that this process has tried, why it failed. None if it passed."""


def has_kernels(device: torch.device) -> bool:
    """Whether Triton can run: on a GPU, or in tests under its interpreter."""
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


def padded_vocabulary(rows: Tensor, axis: int = 0) -> Tensor:
    """`rows` with zeros added along `axis`, up to a multiple of VOCABULARY_STEP."""
    spare = -rows.shape[axis] % VOCABULARY_STEP
    return F.pad(rows, (0, 0) * (rows.ndim - 1 - axis) + (0, spare)) if spare else rows


def noise(like: Tensor, *shape: int) -> Tensor:
    """Random input for a comparison, on the device and in the type of `like`. It leaves torch's own seed alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(like.device, like.dtype)


def difference(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> str | None:
    """Describes a mismatch, if any. Floats must agree within `tolerance` of the largest, and integers exactly."""
    for fast, plain in zip(found, expected, strict=True):
        gap = (fast.detach().float() - plain.detach().float()).where(fast != plain, 0).abs().max()
        if plain.is_floating_point():
            gap /= plain.detach().nan_to_num(neginf=0).abs().max().clamp(min=1e-6)
        if not gap <= tolerance:  # so that NaN fails too
            return f"differs from the plain path by {float(gap):.2g}"
    return None


def failure_of(error: Exception) -> str:
    return f"cannot start ({type(error).__name__}: {' '.join(str(error).split())[:200]})"


def _fault(compare: Comparison, like: Tensor) -> str | None:
    try:
        with torch.cuda.device_of(like):
            return difference(*compare(), 1e-3 if like.dtype == torch.float32 else 5e-2)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its compiler and the driver each raise their own kinds
        return failure_of(error)


def record(name: str, case: Hashable, fault: str | None) -> bool:
    """Notes how a fast path fared, and warns of its first failure. Returns whether it passed."""
    if fault and not any(known for (other, _), known in outcomes.items() if other == name):
        log.warning("The fast path for %s %s, so the slower plain one is used", name, fault)
    outcomes[name, case] = fault
    return fault is None


def proven(name: str, case: Hashable, like: Tensor, compare: Comparison) -> bool:
    """Whether the fast path passes its comparison for `case`, on the device and in the type of `like`."""
    case = case, like.device, like.dtype
    if (name, case) not in outcomes:
        # A new thread has none of the caller's autocast, inference mode or hooks on saved tensors.
        with ThreadPoolExecutor(1) as apart:
            record(name, case, apart.submit(_fault, compare, like).result())
    return outcomes[name, case] is None
