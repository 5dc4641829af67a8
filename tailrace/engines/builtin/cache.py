"""The KV cache."""

import math
import mmap
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tailrace.engines.builtin.scheduler import Copy

BLOCK_TENSORS = 16
"""So many lie in one block: a row moves in few copies, and growing needs little spare memory."""

Shapes = Mapping[int, tuple[Tensor, Tensor]]
"""For each layer, one token's key and value: `[heads, size]` each."""


class KVCache:
    """`layers` has each layer's keys and values, as `[slots, heads, length, size]`."""

    def __init__(self, shapes: Shapes, slots: int, length: int) -> None:
        self.shapes, self.slots, self.length = shapes, slots, length
        self.layers: dict[int, list[Tensor]] = {layer: list(pair) for layer, pair in shapes.items()}
        alike = defaultdict(list)
        for layer, pair in shapes.items():
            for side, like in enumerate(pair):
                alike[like.shape, like.dtype].append((layer, side))
        self._members = [
            places[start : start + BLOCK_TENSORS]
            for places in alike.values()
            for start in range(0, len(places), BLOCK_TENSORS)
        ]
        self._blocks = [self._allocate(members) for members in self._members]

    def reserve(self, length: int) -> bool:
        """Makes room for a sequence longer than any foreseen. Returns whether the tensors moved."""
        if length <= self.length:
            return False
        held, self.length = self.length, length + length // 4
        for number, members in enumerate(self._members):
            block = self._allocate(members)
            block[..., :held, :] = self._blocks[number]
            self._blocks[number] = block
        return True

    def copy(self, copies: Sequence[Copy]) -> None:
        """As if all sources were read before a target is written: rows may swap places."""
        targets = {each.target for each in copies}
        for block in self._blocks if copies else ():
            rows = [block[:, each.source, :, : each.length] for each in copies]
            pairs = zip(copies, rows, strict=True)
            rows = [row.clone() if each.source in targets else row for each, row in pairs]
            for each, row in zip(copies, rows, strict=True):
                block[:, each.target, :, : each.length] = row

    def _allocate(self, members: list[tuple[int, int]]) -> Tensor:
        like = self.shapes[members[0][0]][members[0][1]]
        shape = (len(members), self.slots, like.shape[0], self.length, like.shape[1])
        # Zeros, because a masked NaN would still spoil a sum.
        if like.device.type == "cpu":
            # Mapped pages take memory only once they are written.
            memory = mmap.mmap(-1, math.prod(shape) * like.itemsize, flags=mmap.MAP_PRIVATE)
            block = torch.frombuffer(memory, dtype=like.dtype).view(shape)
        else:
            block = like.new_zeros(shape)
        for (layer, side), tensor in zip(members, block, strict=True):
            self.layers[layer][side] = tensor
        return block
