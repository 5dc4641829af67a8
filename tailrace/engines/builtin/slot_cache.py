"""The KV cache of a CPU, and attention over it.

Each slot has a contiguous row of full length, so attention copies nothing. The rows are mapped
memory, which is taken only as it is written.
"""

import math
import mmap
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tailrace.engines.builtin.scheduler import Copy, Prefill, Step
from tailrace.models.packed.attention import (
    Scoring,
    additive_mask,
    decoding_attention,
    masked_attention,
)

BLOCK_TENSORS = 16
"""Tensors in one allocation: a row moves in few copies, and a rebuild needs little spare memory."""
SLACK = 1.25
"""The memory of ended sequences is given back when the cache exceeds its size by this factor."""
_MAP_NORESERVE = 0x4000

Shapes = Mapping[int, tuple[Tensor, Tensor]]
"""For each layer, one token's key and value: `[heads, size]` each."""


def alike(shapes: Shapes) -> dict[tuple[torch.Size, torch.dtype], list[tuple[int, int]]]:
    """Groups keys and values by shape and dtype, each as (layer, 0 for key or 1 for value)."""
    groups = defaultdict(list)
    for layer, pair in shapes.items():
        for side, like in enumerate(pair):
            groups[like.shape, like.dtype].append((layer, side))
    return groups


def lazy_zeros(like: Tensor, *shape: int) -> Tensor:
    """Zeros of this tensor's type and device. On a CPU they take memory only once written."""
    if like.device.type != "cpu":
        return like.new_zeros(shape)
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
    memory = mmap.mmap(-1, math.prod(shape) * like.itemsize, flags=flags)
    return torch.frombuffer(memory, dtype=like.dtype).view(shape)


class SlotCache:
    """A KV cache. `layers` has each layer's keys and values, `[slots, heads, length, size]`."""

    def __init__(self, shapes: Shapes, slots: int, length: int, tokens: int) -> None:
        """Makes room for `tokens` in all. Rows grow if a sequence is longer than `length`."""
        self._shapes, self._length, self._tokens = shapes, length, tokens
        self.written = [0] * slots
        """For each slot, how many of its tokens have taken memory."""
        self.layers: dict[int, list[Tensor]] = {layer: list(pair) for layer, pair in shapes.items()}
        self._members = [
            places[start : start + BLOCK_TENSORS]
            for places in alike(shapes).values()
            for start in range(0, len(places), BLOCK_TENSORS)
        ]
        self._blocks = [self._allocate(members) for members in self._members]

    def prepare(self, step: Step) -> None:
        """Moves and branches the step's rows, and makes room for its tokens."""
        self._copy(step.copies)
        longest = max(step.positions) + 1
        if longest > self._length or sum(self.written) > SLACK * self._tokens:
            self._length = self._length if longest <= self._length else longest + longest // 4
            self._rebuild(step.held)
        for slot, length in enumerate(step.held):
            self.written[slot] = max(self.written[slot], length)

    def _rebuild(self, held: list[int]) -> None:
        """Moves what is still needed to new memory."""
        for number, members in enumerate(self._members):
            old, new = self._blocks[number], self._allocate(members)
            for slot, length in enumerate(held):
                new[:, slot, :, :length] = old[:, slot, :, :length]
            self._blocks[number] = new
        self.written = [0] * len(self.written)

    def _copy(self, copies: Sequence[Copy]) -> None:
        """Copies rows as if all sources were read first, since rows may swap places."""
        targets = {each.target for each in copies}
        for block in self._blocks if copies else ():
            rows = [block[:, each.source, :, : each.length] for each in copies]
            pairs = zip(copies, rows, strict=True)
            rows = [row.clone() if each.source in targets else row for each, row in pairs]
            for each, row in zip(copies, rows, strict=True):
                block[:, each.target, :, : each.length] = row

    def _allocate(self, members: list[tuple[int, int]]) -> Tensor:
        like = self._shapes[members[0][0]][members[0][1]]
        shape = (len(members), len(self.written), like.shape[0], self._length, like.shape[1])
        block = lazy_zeros(like, *shape)  # Zeros, because a masked NaN would still spoil a sum.
        for (layer, side), tensor in zip(members, block, strict=True):
            self.layers[layer][side] = tensor
        return block


class SlotAttention:
    """The attention of one step: it stores the new keys and values, and attends."""

    def __init__(self, cache: SlotCache, step: Step, positions: Tensor) -> None:
        self._cache, self._step, self._positions = cache, step, positions
        self._slots = torch.arange(step.decoding)
        self._decode_positions = self._positions[: step.decoding]
        self._decode_length = max(step.positions[: step.decoding], default=0) + 1
        self._masks: dict[tuple[int, int], Tensor] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        keys, values = self._cache.layers[layer]
        new = query[0], key[0], value[0]
        outputs = []
        if at := self._step.decoding:
            outputs.append(self._decode(new, keys, values, scoring))
        for prefill in self._step.prefills:
            outputs.append(self._prefill(prefill, at, new, keys, values, scoring))
            at += prefill.stop - prefill.start
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None]

    def _decode(
        self, new: tuple[Tensor, ...], keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        rows, length = self._step.decoding, self._decode_length
        query, key, value = (each[:, :rows].transpose(0, 1) for each in new)
        keys[self._slots, :, self._decode_positions] = key
        values[self._slots, :, self._decode_positions] = value
        mask = self._mask(0, rows, length, scoring.window, query.dtype)
        keys, values = keys[:rows, :, :length], values[:rows, :, :length]
        return decoding_attention(query, keys, values, mask, scoring)

    def _prefill(
        self,
        prefill: Prefill,
        at: int,
        new: tuple[Tensor, ...],
        keys: Tensor,
        values: Tensor,
        scoring: Scoring,
    ) -> Tensor:
        slot, start, stop = prefill.slot, prefill.start, prefill.stop
        query, key, value = (each[:, at : at + stop - start] for each in new)
        for stored, computed in ((keys, key), (values, value)):
            if prefill.donor is not None:
                stored[slot, :, :start] = stored[prefill.donor, :, :start]
            stored[slot, :, start:stop] = computed
        mask = self._mask(at, stop - start, stop, scoring.window, query.dtype)
        return masked_attention(query, keys[slot, :, :stop], values[slot, :, :stop], mask, scoring)

    def _mask(self, at: int, count: int, length: int, window: int, dtype: torch.dtype) -> Tensor:
        """The additive mask, `[count, length]`, of the step's tokens from `at` on."""
        if (at, window) not in self._masks:
            positions = self._positions[at : at + count]
            self._masks[at, window] = causal_mask(positions, length, window, dtype)
        return self._masks[at, window]


def causal_mask(positions: Tensor, length: int, window: int, dtype: torch.dtype) -> Tensor:
    """The additive attention mask, `[tokens, length]`, of tokens at these positions."""
    keys = torch.arange(length, device=positions.device)
    visible = keys <= positions[:, None]
    if window:
        visible &= keys > positions[:, None] - window
    return additive_mask(visible, dtype)
