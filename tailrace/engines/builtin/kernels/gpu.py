# mypy: disable-error-code="import-not-found, import-untyped, untyped-decorator"
"""Attention over the paged KV cache, as Triton kernels that a CUDA graph can hold.

Each token comes with a slot and a position. Both are read on the device, as is the table
of pages, so one launch serves any mix of sequences and reads only what each has cached. Slot -1 is
padding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.engines.builtin.paged_cache import PAGE, PagedCache
from tailrace.models.packed.attention import Scoring

PROGRAMS = 1024
"""With fewer tokens and heads than this, each history is split, so that the GPU is still full."""
MAX_SPLITS = 16


class KernelAttention:
    """Attends each token over its slot's history, without needing a bound on its length."""

    def __init__(self, cache: PagedCache, slots: Tensor, positions: Tensor, *_: object) -> None:
        self._cache, self._places = cache, (slots, positions, cache.table, cache.table.shape[1])

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        keys, values = self._cache.layers[layer]
        heads, key_size = keys.shape[1], keys.shape[3]
        _, query_heads, tokens, _ = query.shape
        size, group = values.shape[-1], query_heads // heads
        query, key, value = (each[0].transpose(0, 1).contiguous() for each in (query, key, value))
        sizes = PAGE, key_size, size, _width(key_size), _width(size)
        _store[tokens, heads](key, value, keys, values, *self._places, *sizes)

        splits = max(1, min(MAX_SPLITS, PROGRAMS // (tokens * heads)))
        parts = query.new_empty((tokens, query_heads, splits, size), dtype=torch.float32)
        weights = parts.new_empty(parts.shape[:-1])
        block = max(16, min(64, (16 << 10) // (max(sizes) * keys.itemsize)))
        inputs = (
            query,
            keys,
            values,
            *self._places,
            scoring.window or self._cache.length,
            scoring.scale,
        )
        tiles = *sizes, group, _width(group), block
        _attend[tokens, heads, splits](*inputs, parts, weights, *tiles, scoring.cap)
        output = value.new_empty((1, tokens, query_heads, size))
        sinks = (weights, False) if scoring.sinks is None else (scoring.sinks, True)
        joined = parts, weights, output, splits, *sinks, size, sizes[-1], MAX_SPLITS
        _join[tokens, query_heads](*joined)
        return output


def _width(size: int) -> int:
    """Rounds a size up to a tile's: a power of two, and at least 16 for matrix products."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit(do_not_specialize=["table_width"])
def _store(
    key: tl.tensor,
    value: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    page: tl.constexpr,
    key_size: tl.constexpr,
    size: tl.constexpr,
    key_width: tl.constexpr,
    width: tl.constexpr,
) -> None:
    token, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    own = tl.load(table + slot * table_width + position // page, slot >= 0, 0).to(tl.int64)
    source = token * heads + head
    target = (own * heads + head) * page + position % page
    k, v = tl.arange(0, key_width), tl.arange(0, width)
    in_key, in_value = (k < key_size) & (slot >= 0), (v < size) & (slot >= 0)
    tl.store(keys + target * key_size + k, tl.load(key + source * key_size + k, in_key), in_key)
    tl.store(values + target * size + v, tl.load(value + source * size + v, in_value), in_value)


@triton.jit(do_not_specialize=["table_width", "window"])
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    page: tl.constexpr,
    key_size: tl.constexpr,
    size: tl.constexpr,
    key_width: tl.constexpr,
    width: tl.constexpr,
    group: tl.constexpr,
    group_width: tl.constexpr,
    block: tl.constexpr,
    cap: tl.constexpr,
) -> None:
    """Attends with the query heads of one key head, over one split of one token's history.

    It writes their outputs to `parts`, and the log of each softmax's denominator to `weights`.
    """
    token, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    slot = tl.load(slots + token)
    end = tl.where(slot >= 0, tl.load(positions + token) + 1, 0).to(tl.int32)
    first = tl.maximum(end - window, 0)
    share = tl.cdiv(tl.cdiv(end - first, splits), block) * block
    start = first + split * share
    stop = tl.minimum(start + share, end)

    g, k, v = tl.arange(0, group_width), tl.arange(0, key_width)[None], tl.arange(0, width)[None]
    rows, real = (token * heads + head) * group + g, g < group
    asked = tl.load(query + rows[:, None] * key_size + k, real[:, None] & (k < key_size), 0.0)
    top = tl.full([group_width], -1e30, tl.float32)
    total = tl.zeros([group_width], tl.float32)
    output = tl.zeros([group_width, width], tl.float32)
    for at in range(start, stop, block):
        n = at + tl.arange(0, block)
        seen = (n < stop)[:, None]
        pages = tl.load(table + slot * table_width + n // page, n < stop, 0).to(tl.int64)
        cells = ((pages * heads + head) * page + n % page)[:, None]
        key = tl.load(keys + cells * key_size + k, seen & (k < key_size), 0.0)
        value = tl.load(values + cells * size + v, seen & (v < size), 0.0)
        scores = tl.dot(asked, tl.trans(key), input_precision="ieee") * scale
        if cap > 0:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # That is a tanh.
        scores = tl.where((n < stop)[None, :], scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        odds, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * decay + tl.sum(odds, 1)
        more = tl.dot(odds.to(value.dtype), value, input_precision="ieee")
        output = output * decay[:, None] + more
        top = new_top
    total = tl.maximum(total, 1.0)  # Only an empty split has a total below 1.
    places = rows * splits + split
    tl.store(
        parts + places[:, None] * size + v, output / total[:, None], real[:, None] & (v < size)
    )
    tl.store(weights + places, top + tl.log(total), real)


@triton.jit(do_not_specialize=["splits"])
def _join(
    parts: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    sinks: tl.tensor,
    has_sinks: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    most: tl.constexpr,
) -> None:
    head, s, v = tl.program_id(1), tl.arange(0, most), tl.arange(0, width)
    row = tl.program_id(0) * tl.num_programs(1) + head
    places, real = row * splits + s, s < splits
    weight = tl.load(weights + places, real, -1e30)
    sink = tl.load(sinks + head).to(tl.float32) if has_sinks else -2e30
    top = tl.maximum(tl.max(weight, 0), sink)
    odds = tl.exp(weight - top)
    total = tl.sum(odds, 0) + tl.exp(sink - top)
    each = tl.load(parts + places[:, None] * size + v[None], real[:, None] & (v < size)[None], 0.0)
    tl.store(output + row * size + v, tl.sum(each * odds[:, None], 0) / total, v < size)
