"""Attention over the KV cache of a CPU, which it reads where it lies."""

import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tailrace.engines.builtin.cache import SlotCache
from tailrace.engines.builtin.scheduler import Prefill, Step
from tailrace.models.decoder import masked_attention


class SlotAttention:
    """The attention of one step: it stores the new keys and values, and attends."""

    def __init__(self, cache: SlotCache, step: Step, positions: Tensor) -> None:
        self._cache, self._step, self._positions = cache, step, positions
        self._slots = torch.arange(step.decoding)
        self._decode_positions = self._positions[: step.decoding]
        self._decode_length = max(step.positions[: step.decoding], default=0) + 1
        self._masks: dict[tuple[int, int], Tensor] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        keys, values = self._cache.layers[layer]
        new = query[0], key[0], value[0]
        outputs = []
        if at := self._step.decoding:
            outputs.append(self._decode(new, keys, values, scale, window))
        for prefill in self._step.prefills:
            outputs.append(self._prefill(prefill, at, new, keys, values, scale, window))
            at += prefill.stop - prefill.start
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None]

    def _decode(
        self, new: tuple[Tensor, ...], keys: Tensor, values: Tensor, scale: float, window: int
    ) -> Tensor:
        rows, length = self._step.decoding, self._decode_length
        query, key, value = (each[:, :rows].transpose(0, 1) for each in new)
        keys[self._slots, :, self._decode_positions] = key
        values[self._slots, :, self._decode_positions] = value
        # The query heads that share a key head go in as one short sequence, so keys are read once.
        output = scaled_dot_product_attention(
            query.reshape(rows, keys.shape[1], -1, query.shape[-1]),
            keys[:rows, :, :length],
            values[:rows, :, :length],
            attn_mask=self._mask(0, rows, length, window, query.dtype)[:, None, None],
            scale=scale,
        )
        return output.reshape(rows, query.shape[1], -1)

    def _prefill(
        self,
        prefill: Prefill,
        at: int,
        new: tuple[Tensor, ...],
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int,
    ) -> Tensor:
        slot, start, stop = prefill.slot, prefill.start, prefill.stop
        query, key, value = (each[:, at : at + stop - start] for each in new)
        for stored, computed in ((keys, key), (values, value)):
            if prefill.donor is not None:
                stored[slot, :, :start] = stored[prefill.donor, :, :start]
            stored[slot, :, start:stop] = computed
        mask = self._mask(at, stop - start, stop, window, query.dtype)
        return masked_attention(query, keys[slot, :, :stop], values[slot, :, :stop], mask, scale)

    def _mask(self, at: int, count: int, length: int, window: int, dtype: torch.dtype) -> Tensor:
        """`[count, length]`, to be added to the scores of the step's tokens from `at` on."""
        if (at, window) not in self._masks:
            positions = self._positions[at : at + count]
            self._masks[at, window] = causal_mask(positions, length, window, dtype)
        return self._masks[at, window]


def causal_mask(positions: Tensor, length: int, window: int, dtype: torch.dtype) -> Tensor:
    """`[tokens, length]`, to be added to the scores of tokens that stand at these positions."""
    keys = torch.arange(length, device=positions.device)
    hidden = keys > positions[:, None]
    if window:
        hidden |= keys <= positions[:, None] - window
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)
