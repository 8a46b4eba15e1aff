"""Telling whether weights have changed, and how much of a change survives rounding to bf16."""

import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

_CHUNK = 1 << 22
_SAMPLED_ROWS = 16


def checksum(tensors: Iterable[Tensor]) -> int:
    """Of the exact bits, in order. It is computed on each tensor's own device."""
    sums = []
    for tensor in tensors:
        for chunk in tensor.detach().flatten().split(_CHUNK):
            bits = chunk.float().view(torch.int32).long()
            # Weighted by place, or one weight's step up could cancel another's step down.
            places = torch.arange(1, len(bits) + 1, device=bits.device)
            sums.append(int((bits * places).sum()))
    return hash(tuple(sums))


def stored_tensors(folder: Path, rows: int | None = None) -> Iterator[tuple[str, Tensor]]:
    """A model folder's weights, one at a time. With `rows`, only that many rows of each matrix."""
    for path in sorted(folder.glob("model*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in sorted(file.keys()):
                if rows is None:
                    yield name, file.get_tensor(name)
                elif len(file.get_slice(name).get_shape()) == 2:
                    yield name, file.get_slice(name)[:rows]


def share_changed_in_bf16(start: Path, trained: Path) -> float | None:
    """In the median trained matrix, the share of weights that still differ once both models are rounded to bf16.

    None if the folders have no matrix in common.
    """
    before = dict(stored_tensors(start, _SAMPLED_ROWS))
    shares = []
    compared = False
    for name, after in stored_tensors(trained, _SAMPLED_ROWS):
        if name not in before or before[name].shape != after.shape:
            continue
        compared = True
        if not torch.equal(before[name].to(after.dtype), after):  # otherwise it was frozen
            shares.append(float((before[name].bfloat16() != after.bfloat16()).float().mean()))
    if not compared:
        return None
    return statistics.median(shares or [0.0])
