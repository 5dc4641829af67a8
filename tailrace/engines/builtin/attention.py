"""Attention over the KV cache in plain torch, for any device and any step."""

import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tailrace.engines.builtin.cache import KVCache
from tailrace.engines.builtin.scheduler import Prefill, Step
from tailrace.models.decoder import masked_attention


class CachedAttention:
    """The attention of one step: it stores the new keys and values, and attends."""

    def __init__(self, cache: KVCache, step: Step, device: torch.device) -> None:
        self._cache, self._step, self._device = cache, step, device
        self._slots = torch.arange(step.decoding, device=device)
        self._positions = torch.tensor(step.positions, device=device)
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
            back = self._positions[at : at + count, None] - torch.arange(
                length, device=self._device
            )
            hidden = (back < 0) | (back >= window) if window else back < 0
            mask = torch.zeros(hidden.shape, dtype=dtype, device=self._device)
            self._masks[at, window] = mask.masked_fill_(hidden, -math.inf)
        return self._masks[at, window]
