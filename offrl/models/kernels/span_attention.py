"""Flash attention (Dao 2023) in which each key is visible to one span of queries.

That covers a token tree in pre-order, and an encoder's texts laid end to end. torch's variable-length and flex
attention have no backward pass on a CPU, so no test without a GPU could run them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from offrl.models.fast_paths import ATTENTION_BLOCK


@triton.jit
def _rows(base, rows, stride, count, SIZE: tl.constexpr, LANES: tl.constexpr):
    lanes = tl.arange(0, LANES)[None, :]
    return tl.load(base + rows[:, None] * stride + lanes, (rows < count)[:, None] & (lanes < SIZE), 0.0)


@triton.jit
def _store(base, rows, stride, count, values, SIZE: tl.constexpr, LANES: tl.constexpr):
    lanes = tl.arange(0, LANES)[None, :]
    inside = (rows < count)[:, None] & (lanes < SIZE)
    tl.store(base + rows[:, None] * stride + lanes, values.to(base.dtype.element_ty), inside)


@triton.jit
def _scores(query, key, asking, seen, starts, ends, positions, count, scale, window):
    """[queries, keys], with minus infinity where a key is not visible."""
    start = tl.load(starts + seen, seen < count, 0)[None, :]
    end = tl.load(ends + seen, seen < count, 0)[None, :]
    distance = tl.load(positions + asking, asking < count, 0)[:, None] - tl.load(positions + seen, seen < count, 0)
    visible = (start <= asking[:, None]) & (asking[:, None] < end) & (distance < window)
    return tl.where(visible, tl.dot(query, tl.trans(key), input_precision="ieee") * scale, float("-inf"))


@triton.jit
def absorb(scores, value, peak, total, mixed):
    """One step of the online softmax: takes a block of keys into the running maximum, sum and weighted values."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp(scores - new_peak[:, None])
    decay = tl.exp(peak - new_peak)
    mixed = mixed * decay[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["count"])
def forward_kernel(
    queries, keys, values, out, normalisers, starts, ends, positions, offsets, blocks, count, scale, window,
    HEADS: tl.constexpr, SHARERS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each block of queries and each head."""
    head = tl.program_id(1)
    shared = head // SHARERS * SIZE
    asking = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    query = _rows(queries + head * SIZE, asking, HEADS * SIZE, count, SIZE, LANES)
    peak = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, LANES], tl.float32)
    at = tl.load(offsets + tl.program_id(0))
    stop = tl.load(offsets + tl.program_id(0) + 1)
    while at < stop:
        seen = tl.load(blocks + at) * BLOCK + tl.arange(0, BLOCK)
        key = _rows(keys + shared, seen, HEADS // SHARERS * SIZE, count, SIZE, LANES)
        value = _rows(values + shared, seen, HEADS // SHARERS * SIZE, count, SIZE, LANES)
        scores = _scores(query, key, asking, seen, starts, ends, positions, count, scale, window)
        peak, total, mixed = absorb(scores, value, peak, total, mixed)
        at += 1
    total = tl.maximum(total, 1e-30)  # the rows past the end see nothing
    _store(out + head * SIZE, asking, HEADS * SIZE, count, mixed / total[:, None], SIZE, LANES)
    tl.store(normalisers + asking * HEADS + head, peak + tl.log(total), asking < count)


@triton.jit(do_not_specialize=["count"])
def to_queries_kernel(
    queries, keys, values, upstream, normalisers, along, to_queries, starts, ends, positions, offsets, blocks,
    count, scale, window,
    HEADS: tl.constexpr, SHARERS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each block of queries and each head. `along` is each output's product with its gradient."""
    head = tl.program_id(1)
    shared = head // SHARERS * SIZE
    asking = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    query = _rows(queries + head * SIZE, asking, HEADS * SIZE, count, SIZE, LANES)
    to_out = _rows(upstream + head * SIZE, asking, HEADS * SIZE, count, SIZE, LANES)
    normaliser = tl.load(normalisers + asking * HEADS + head, asking < count, 0.0)[:, None]
    mean = tl.load(along + asking * HEADS + head, asking < count, 0.0)[:, None]
    to_query = tl.zeros([BLOCK, LANES], tl.float32)
    at = tl.load(offsets + tl.program_id(0))
    stop = tl.load(offsets + tl.program_id(0) + 1)
    while at < stop:
        seen = tl.load(blocks + at) * BLOCK + tl.arange(0, BLOCK)
        key = _rows(keys + shared, seen, HEADS // SHARERS * SIZE, count, SIZE, LANES)
        value = _rows(values + shared, seen, HEADS // SHARERS * SIZE, count, SIZE, LANES)
        weights = tl.exp(_scores(query, key, asking, seen, starts, ends, positions, count, scale, window) - normaliser)
        to_scores = weights * (tl.dot(to_out, tl.trans(value), input_precision="ieee") - mean)
        to_query += tl.dot(to_scores.to(key.dtype), key, input_precision="ieee")
        at += 1
    _store(to_queries + head * SIZE, asking, HEADS * SIZE, count, to_query * scale, SIZE, LANES)


@triton.jit(do_not_specialize=["count"])
def to_keys_kernel(
    queries, keys, values, upstream, normalisers, along, to_keys, to_values, starts, ends, positions, offsets, blocks,
    count, scale, window,
    HEADS: tl.constexpr, SHARERS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each block of keys and each key head, so no two write to one place."""
    shared = tl.program_id(1) * SIZE
    seen = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = _rows(keys + shared, seen, HEADS // SHARERS * SIZE, count, SIZE, LANES)
    value = _rows(values + shared, seen, HEADS // SHARERS * SIZE, count, SIZE, LANES)
    to_key = tl.zeros([BLOCK, LANES], tl.float32)
    to_value = tl.zeros([BLOCK, LANES], tl.float32)
    at = tl.load(offsets + tl.program_id(0)) * SHARERS
    stop = tl.load(offsets + tl.program_id(0) + 1) * SHARERS
    while at < stop:
        head = tl.program_id(1) * SHARERS + at % SHARERS
        asking = tl.load(blocks + at // SHARERS) * BLOCK + tl.arange(0, BLOCK)
        query = _rows(queries + head * SIZE, asking, HEADS * SIZE, count, SIZE, LANES)
        to_out = _rows(upstream + head * SIZE, asking, HEADS * SIZE, count, SIZE, LANES)
        normaliser = tl.load(normalisers + asking * HEADS + head, asking < count, 0.0)[:, None]
        mean = tl.load(along + asking * HEADS + head, asking < count, 0.0)[:, None]
        weights = tl.exp(_scores(query, key, asking, seen, starts, ends, positions, count, scale, window) - normaliser)
        to_scores = weights * (tl.dot(to_out, tl.trans(value), input_precision="ieee") - mean)
        to_value += tl.dot(tl.trans(weights.to(value.dtype)), to_out, input_precision="ieee")
        to_key += tl.dot(tl.trans(to_scores.to(key.dtype)), query, input_precision="ieee")
        at += 1
    _store(to_keys + shared, seen, HEADS // SHARERS * SIZE, count, to_key * scale, SIZE, LANES)
    _store(to_values + shared, seen, HEADS // SHARERS * SIZE, count, to_value, SIZE, LANES)


def lanes_for(size: int) -> int:
    return int(max(16, triton.next_power_of_2(size)))


class _SpanAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: Any, scale: float, window: int) -> Tensor:
        count, heads, size = query.shape
        ctx.spans = spans
        ctx.rest = count, scale, window, heads, heads // key.shape[1], size, lanes_for(size), ATTENTION_BLOCK
        out = torch.empty_like(query)
        normalisers = query.new_empty(count, heads, dtype=torch.float32)
        with torch.cuda.device_of(query):
            forward_kernel[triton.cdiv(count, ATTENTION_BLOCK), heads](
                query, key, value, out, normalisers, *spans.nodes, *spans.keys_of_queries, *ctx.rest
            )
        ctx.save_for_backward(query, key, value, out, normalisers)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None, None]:
        query, key, value, out, normalisers = ctx.saved_tensors
        spans = ctx.spans
        given = query, key, value, upstream.contiguous(), normalisers, (upstream.float() * out).sum(2).contiguous()
        to_query, to_key, to_value = map(torch.empty_like, (query, key, value))
        blocks = triton.cdiv(len(query), ATTENTION_BLOCK)
        with torch.cuda.device_of(query):
            to_queries_kernel[blocks, query.shape[1]](*given, to_query, *spans.nodes, *spans.keys_of_queries, *ctx.rest)
            to_keys_kernel[blocks, key.shape[1]](
                *given, to_key, to_value, *spans.nodes, *spans.queries_of_keys, *ctx.rest
            )
        return to_query, to_key, to_value, None, None, None


def span_attention(query: Tensor, key: Tensor, value: Tensor, spans: Any, scale: float, window: int) -> Tensor:
    """Attention over [tokens, heads, head size], in the type of `value`. `spans` is a `Spans`."""
    parts = (part.to(value.dtype).contiguous() for part in (query, key, value))
    out: Tensor = _SpanAttention.apply(*parts, spans, scale, window)
    return out
