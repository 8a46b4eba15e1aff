"""Attention over a cache, where each row lists the slots that it sees. No key is copied or read past a row's end."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from offrl.models.attention import AttentionRule
from offrl.models.kernels.span_attention import absorb, lanes_for

_MOST_QUERIES = 64
_BLOCK = 64


@triton.jit(do_not_specialize=["path_stride"])
def slot_kernel(
    queries, store, out, sinks, paths, positions, shared_lengths, path_stride, scale, window, cap,
    COUNT: tl.constexpr, HEADS: tl.constexpr, SHARERS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    QUERIES: tl.constexpr, BLOCK: tl.constexpr, CAPPED: tl.constexpr, SINKS: tl.constexpr,
):  # fmt: skip
    """One program serves COUNT rows of one length for one key head. It reads the start that they share once."""
    first = tl.program_id(0).to(tl.int64) * COUNT
    head = tl.program_id(1)
    member = tl.arange(0, QUERIES) // SHARERS
    query_head = head * SHARERS + tl.arange(0, QUERIES) % SHARERS
    lanes = tl.arange(0, LANES)[None, :]
    inside = (member < COUNT)[:, None] & (lanes < SIZE)
    query_at = ((first + member) * HEADS * SHARERS + query_head)[:, None] * SIZE + lanes
    query = tl.load(queries + query_at, inside, 0.0)
    position = tl.load(positions + first)
    shared = tl.load(shared_lengths + first)
    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, LANES], tl.float32)
    if SINKS:
        peak = tl.load(sinks + query_head).to(tl.float32)
        total += 1.0

    # The shared slots come first, and then each row's own, a depth at a time.
    stop = shared + (position + 1 - shared) * COUNT
    start = 0
    while start < stop:
        place = start + tl.arange(0, BLOCK)
        past_shared = tl.maximum(place - shared, 0)
        owner = past_shared % COUNT
        depth = tl.minimum(place, shared) + past_shared // COUNT
        wanted = (place < stop) & (position - depth < window)
        slot = tl.load(paths + (first + owner) * path_stride + depth, wanted, 0).to(tl.int64)
        at = store + (slot[:, None] * HEADS + head) * 2 * SIZE + lanes
        key = tl.load(at, wanted[:, None] & (lanes < SIZE), 0.0)
        value = tl.load(at + SIZE, wanted[:, None] & (lanes < SIZE), 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAPPED:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
        visible = wanted[None, :] & ((place < shared)[None, :] | (owner[None, :] == member[:, None]))
        peak, total, mixed = absorb(tl.where(visible, scores, float("-inf")), value, peak, total, mixed)
        start += BLOCK
    tl.store(out + query_at, (mixed / tl.maximum(total, 1e-30)[:, None]).to(out.dtype.element_ty), inside)


def slot_attention(
    query: Tensor, store: Tensor, paths: Tensor, positions: Tensor, shared: Tensor, count: int, rule: AttentionRule
) -> Tensor:
    """Attention for [rows, heads, head size], over a `store` of [slots, key heads, a key and its value].

    Every `count` rows have one position, and the first `shared` slots of their paths are the same.
    """
    rows, query_heads, size = query.shape
    heads = store.shape[1]
    sharers = query_heads // heads
    together = max(n for n in range(1, count + 1) if count % n == 0 and (n == 1 or n * sharers <= _MOST_QUERIES))
    query = query.to(store.dtype).contiguous()
    out = torch.empty_like(query)
    has_sinks = rule.sinks is not None
    with torch.cuda.device_of(query):
        slot_kernel[rows // together, heads](
            query, store, out, rule.sinks if has_sinks else query, paths, positions, shared, paths.stride(0),
            rule.scale, rule.reach, rule.cap or 1.0,
            together, heads, sharers, size, lanes_for(size), lanes_for(together * sharers), _BLOCK,
            bool(rule.cap), has_sinks,
        )  # fmt: skip
    return out
