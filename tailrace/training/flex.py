"""Attention over a pack's tree of tokens with flex attention, which holds no mask in memory."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tailrace.models.devices import to_device
from tailrace.training.packing import Pack

BLOCK = 128


@functools.cache
def _kernel(device: str) -> Any:
    # Uncompiled, it makes the whole matrix of scores; that serves only to test the mask.
    return torch.compile(flex_attention, dynamic=True) if device == "cuda" else flex_attention


class FlexTreeAttention:
    def __init__(self, pack: Pack, device: torch.device) -> None:
        # Padded to whole blocks, and to two, for which the same compiled kernel always serves.
        self._size = max(2, -(-len(pack.tokens) // BLOCK)) * BLOCK
        padding = np.arange(len(pack.tokens), self._size)
        self._ends = to_device(np.concatenate([pack.subtree_ends, padding + 1]), device)
        self._positions = to_device(np.concatenate([pack.positions, padding]), device)
        self._masks: dict[int, BlockMask] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        tokens = query.shape[2]
        # Under autocast, rotary embeddings leave queries and keys in fp32.
        inputs = [
            nn.functional.pad(each.to(value.dtype), (0, 0, 0, self._size - tokens)).contiguous()
            for each in (query, key, value)
        ]
        if window not in self._masks:
            self._masks[window] = self.block_mask(window)
        output: Tensor = _kernel(query.device.type)(
            *inputs, block_mask=self._masks[window], scale=scale, enable_gqa=True
        )
        # Some models take a view of it, and the others would make this copy themselves.
        return output[:, :, :tokens].transpose(1, 2).contiguous()

    def block_mask(self, window: int) -> BlockMask:
        """Which blocks are seen, wholly or in part, follows from their first and last ends."""
        ends, positions = self._ends, self._positions
        # A tensor, so that another window is no other kernel.
        reach = ends.new_full((), window or self._size)

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            near = positions[query] - positions[key] < reach
            return (key <= query) & (query < ends[key]) & near

        starts = torch.arange(0, self._size, BLOCK, device=ends.device)
        queries, by_block = starts[:, None], ends.view(-1, BLOCK)
        some = (starts <= queries) & (queries < by_block.amax(1))
        whole = (starts < queries) & (queries + BLOCK <= by_block.amin(1)) & (window == 0)
        partly, wholly = _listed(some & ~whole), _listed(whole)
        return BlockMask.from_kv_blocks(*partly, *wholly, BLOCK_SIZE=BLOCK, mask_mod=visible)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of a matrix of flags, how many are set, and their columns first."""
    flags = blocks[None, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()
