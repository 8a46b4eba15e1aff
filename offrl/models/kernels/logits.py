"""Kernels over rows as wide as the vocabulary, which read them in their own precision and make no fp32 copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from offrl.models.fast_paths import VOCABULARY_STEP

_BLOCKS_AT_ONCE = 32
_SOFTMAX_BLOCK = 4096


@triton.jit
def summarise_kernel(
    logits, allowed, peaks, masses, vocabulary, blocks, scale,
    WIDTH: tl.constexpr, AT_ONCE: tl.constexpr, COUNTS_BANNED: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    token = block[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    values = tl.load(logits + row * blocks * WIDTH + token, token < vocabulary, float("-inf")).to(tl.float32) * scale
    usable = tl.where(tl.load(allowed + token, token < vocabulary, 0) != 0, values, float("-inf"))
    counted = values if COUNTS_BANNED else usable
    shift = tl.maximum(tl.max(counted, 1), -1e30)
    mass = shift + tl.log(tl.maximum(tl.sum(tl.exp(counted - shift[:, None]), 1), 1e-30))
    tl.store(peaks + row * blocks + block, tl.max(usable, 1), block < blocks)
    tl.store(masses + row * blocks + block, mass, block < blocks)


def summarise(logits: Tensor, allowed: Tensor, vocabulary: int, scale: float, counts_banned: bool) -> Tensor:
    """[2, rows, blocks]: for each block of the vocabulary, its largest allowed logit and its log-sum-exp."""
    blocks = logits.shape[1] // VOCABULARY_STEP
    found = logits.new_empty(2, len(logits), blocks, dtype=torch.float32)
    with torch.cuda.device_of(logits):
        summarise_kernel[len(logits), triton.cdiv(blocks, _BLOCKS_AT_ONCE)](
            logits, allowed, *found, vocabulary, blocks, scale, VOCABULARY_STEP, _BLOCKS_AT_ONCE, counts_banned
        )
    return found


@triton.jit
def softmax_kernel(logits, normalisers, vocabulary, width, BLOCK: tl.constexpr):
    row = logits + tl.program_id(0).to(tl.int64) * width
    peaks = tl.full([BLOCK], -1e30, tl.float32)
    totals = tl.zeros([BLOCK], tl.float32)
    start = 0
    while start < vocabulary:
        token = start + tl.arange(0, BLOCK)
        values = tl.load(row + token, token < vocabulary, float("-inf")).to(tl.float32)
        new_peaks = tl.maximum(peaks, values)
        totals = totals * tl.exp(peaks - new_peaks) + tl.exp(values - new_peaks)
        peaks = new_peaks
        start += BLOCK
    peak = tl.max(peaks, 0)
    normaliser = peak + tl.log(tl.sum(totals * tl.exp(peaks - peak), 0))
    tl.store(normalisers + tl.program_id(0), normaliser)

    start = 0
    while start < width:
        token = start + tl.arange(0, BLOCK)
        values = tl.load(row + token, token < vocabulary, float("-inf")).to(tl.float32)
        tl.store(row + token, tl.exp(values - normaliser).to(logits.dtype.element_ty), token < width)
        start += BLOCK


def softmax_in_place(logits: Tensor, vocabulary: int) -> Tensor:
    """Turns each row into probabilities, with zeros past `vocabulary`. Returns each row's log-sum-exp."""
    normalisers = logits.new_empty(len(logits), dtype=torch.float32)
    with torch.cuda.device_of(logits):
        softmax_kernel[(len(logits),)](logits, normalisers, vocabulary, logits.shape[1], _SOFTMAX_BLOCK, num_warps=8)
    return normalisers
