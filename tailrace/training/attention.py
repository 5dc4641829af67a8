"""The trainer's attention over a pack's tree of tokens: in plain blocks, or with flex attention.

In depth-first order, whatever a run of tokens attends to outside itself is an ancestor of its
first token. So the pack is cut into blocks, and each block attends to one path and to itself:
the cost grows with the length of the sequences, not with the square of the pack's.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from tailrace.models.devices import to_device
from tailrace.models.packed.attention import Scoring, additive_mask, masked_attention
from tailrace.training.packing import Pack

MIN_BLOCK_TOKENS = {"cpu": 128, "cuda": 256}
"""Smaller blocks compute fewer scores that the mask hides, but take more calls."""
BLOCK = 128
"""Tokens in a block of flex attention."""


class TreeAttention:
    """Tree attention in plain torch, with an explicit mask for each block."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        # Each block keeps a copy of its path for the backward pass, so long paths get few blocks.
        self._block = max(MIN_BLOCK_TOKENS[device.type], int(pack.positions.max()) // 4)
        size = len(pack.tokens)
        seen = []
        for start in range(0, size, self._block):
            ancestors = np.flatnonzero(pack.subtree_ends[:start] > start)
            seen.append(np.append(ancestors, np.arange(start, min(start + self._block, size))))
        self._seen = to_device(np.concatenate(seen), device)
        self._sizes = [len(each) for each in seen]
        self._positions = to_device(pack.positions, device)
        self._subtree_ends = to_device(pack.subtree_ends, device)
        self._masks: dict[int, list[Tensor]] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        # Under autocast, rotary embeddings leave queries and keys in fp32.
        query, key = query.to(value.dtype), key.to(value.dtype)
        if len(self._sizes) > 1:
            key, value = key.index_select(2, self._seen), value.index_select(2, self._seen)
        if (window := scoring.window) not in self._masks:
            self._masks[window] = self._make_masks(window, value.dtype)
        blocks = zip(
            query.squeeze(0).split(self._block, 1),
            key.squeeze(0).split(self._sizes, 1),
            value.squeeze(0).split(self._sizes, 1),
            self._masks[window],
            strict=True,
        )
        outputs = [masked_attention(q, k, v, mask, scoring) for q, k, v, mask in blocks]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None]

    def _make_masks(self, window: int, dtype: torch.dtype) -> list[Tensor]:
        everyone = torch.arange(len(self._positions), device=self._seen.device)
        masks, blocks = [], everyone.split(self._block)
        for block, keys in zip(blocks, self._seen.split(self._sizes), strict=True):
            queries = block[:, None]
            visible = (keys <= queries) & (queries < self._subtree_ends[keys])
            if window:
                visible &= self._positions[queries] - self._positions[keys] < window
            masks.append(additive_mask(visible, dtype))
        return masks


@functools.cache
def _kernel(device: str) -> Any:
    # Uncompiled, it makes the whole matrix of scores; that serves only to test the mask.
    return torch.compile(flex_attention, dynamic=True) if device == "cuda" else flex_attention


@functools.cache
def _capping(cap: float) -> Any:
    return (lambda score, batch, head, query, key: torch.tanh(score / cap) * cap) if cap else None


class FlexTreeAttention:
    """Tree attention for GPUs through flex attention, which holds no mask in memory."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        # Padded to two or more whole blocks, so that one compiled kernel serves every size.
        self._size = max(2, -(-len(pack.tokens) // BLOCK)) * BLOCK
        padding = np.arange(len(pack.tokens), self._size)
        self._ends = to_device(np.concatenate([pack.subtree_ends, padding + 1]), device)
        self._positions = to_device(np.concatenate([pack.positions, padding]), device)
        self._masks: dict[int, BlockMask] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        tokens = query.shape[2]
        # Under autocast, rotary embeddings leave queries and keys in fp32.
        inputs = [
            nn.functional.pad(each.to(value.dtype), (0, 0, 0, self._size - tokens)).contiguous()
            for each in (query, key, value)
        ]
        if (window := scoring.window) not in self._masks:
            self._masks[window] = self.block_mask(window)
        options = {"block_mask": self._masks[window], "scale": scoring.scale, "enable_gqa": True}
        kernel = functools.partial(_kernel(query.device.type), score_mod=_capping(scoring.cap))
        if scoring.sinks is None:
            output = kernel(*inputs, **options)
        else:
            # A sink only adds to the softmax's denominator, of which `lse` is the logarithm.
            output, sums = kernel(*inputs, **options, return_aux=AuxRequest(lse=True))
            output = output * (sums.lse - scoring.sinks[:, None]).sigmoid()[..., None].to(output)
        # Some models take a view of it, and the others would make this copy themselves.
        attended: Tensor = output[:, :, :tokens].transpose(1, 2).contiguous()
        return attended

    def block_mask(self, window: int) -> BlockMask:
        """Finds the wholly and the partly visible blocks, from where their subtrees end."""
        ends, positions = self._ends, self._positions
        # A tensor, so that another window does not compile another kernel.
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
