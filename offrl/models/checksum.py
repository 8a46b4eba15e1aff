"""Telling whether weights have changed, and how much of a change survives rounding to bf16."""

import statistics
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

_CHUNK = 1 << 20
_SAMPLED_ROWS = 16


@cache
def _odd_numbers(device: torch.device) -> Tensor:
    """Odd multipliers, which lose no bit even when a product overflows."""
    return torch.arange(1, 2 * _CHUNK, 2, device=device)


def checksum(tensors: Iterable[Tensor]) -> int:
    """Hashes the tensors' exact bits in order, on their own devices."""
    sums = []
    for tensor in tensors:
        raw = tensor.detach().contiguous().flatten().view(torch.uint8)
        is_aligned = len(raw) % 8 == 0 and raw.storage_offset() % 8 == 0
        for bits in (raw.view(torch.int64) if is_aligned else raw).split(_CHUNK):
            # Weighted by place, or one weight's step up could cancel another's step down.
            sums.append(int((bits * _odd_numbers(bits.device)[: len(bits)]).sum()))
    return hash(tuple(sums))


def _first_rows(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Yields the first rows of each matrix in a model folder."""
    for path in sorted(folder.glob("model*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in sorted(file.keys()):
                if len(file.get_slice(name).get_shape()) == 2:
                    yield name, file.get_slice(name)[:_SAMPLED_ROWS]


def share_changed_in_bf16(start: Path, trained: Path) -> float | None:
    """In the median trained matrix, the share of weights that still differ once both models are rounded to bf16.

    None if the folders have no matrix in common.
    """
    before = dict(_first_rows(start))
    common = [(before[name], new) for name, new in _first_rows(trained) if name in before]
    pairs = [(old, new) for old, new in common if old.shape == new.shape]
    changed = [(old, new) for old, new in pairs if not torch.equal(old.to(new.dtype), new)]  # the others were frozen
    shares = [float((old.bfloat16() != new.bfloat16()).float().mean()) for old, new in changed]
    return statistics.median(shares or [0.0]) if pairs else None
