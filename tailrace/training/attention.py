"""Attention over a pack's tree of tokens.

In depth-first order, whatever a run of tokens attends to outside itself is an ancestor of its
first token. So the pack is cut into blocks, and each block attends to one path and to itself:
the cost grows with the length of the sequences, not with the square of the pack's.
"""

import math

import numpy as np
import torch
from torch import Tensor

from tailrace.models.decoder import masked_attention
from tailrace.models.devices import to_device
from tailrace.training.packing import Pack

MIN_BLOCK_TOKENS = 256


class TreeAttention:
    def __init__(self, pack: Pack, device: torch.device) -> None:
        # Each block keeps a copy of its path for the backward pass, so long paths get few blocks.
        self._block = max(MIN_BLOCK_TOKENS, int(pack.positions.max()) // 4)
        size = len(pack.tokens)
        seen = []
        for start in range(0, size, self._block):
            ancestors = np.flatnonzero(pack.subtree_ends[:start] > start)
            seen.append(
                np.concatenate([ancestors, np.arange(start, min(start + self._block, size))])
            )
        self._seen = to_device(np.concatenate(seen), device)
        self._sizes = [len(each) for each in seen]
        self._positions = to_device(pack.positions, device)
        self._subtree_ends = to_device(pack.subtree_ends, device)
        self._masks: dict[int, list[Tensor]] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        # Under autocast, rotary embeddings leave queries and keys in fp32.
        query, key = query.to(value.dtype), key.to(value.dtype)
        if len(self._sizes) > 1:
            key, value = key.index_select(2, self._seen), value.index_select(2, self._seen)
        if window not in self._masks:
            self._masks[window] = self._make_masks(window, value.dtype)
        blocks = zip(
            query.squeeze(0).split(self._block, 1),
            key.squeeze(0).split(self._sizes, 1),
            value.squeeze(0).split(self._sizes, 1),
            self._masks[window],
            strict=True,
        )
        outputs = [masked_attention(q, k, v, mask, scale) for q, k, v, mask in blocks]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None]

    def _make_masks(self, window: int, dtype: torch.dtype) -> list[Tensor]:
        everyone = torch.arange(len(self._positions), device=self._seen.device)
        masks = []
        for block, keys in zip(
            everyone.split(self._block), self._seen.split(self._sizes), strict=True
        ):
            queries = block[:, None]
            visible = (keys <= queries) & (queries < self._subtree_ends[keys])
            if window:
                visible &= self._positions[queries] - self._positions[keys] < window
            masks.append(torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf))
        return masks
