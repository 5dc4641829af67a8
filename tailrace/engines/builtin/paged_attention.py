"""Attention over the paged KV cache in plain torch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tailrace.engines.builtin.attention import causal_mask
from tailrace.engines.builtin.paged import PAGE, PagedCache, pages_for
from tailrace.engines.builtin.scheduler import Step
from tailrace.models.decoder import Attention, masked_attention
from tailrace.models.devices import to_device

GATHER_TOKENS = 1 << 16
"""The histories are copied out of their pages, about this many tokens at a time."""

TokenAttention = Callable[[PagedCache, Tensor, Tensor, Sequence[int]], Attention]
"""Makes the attention of single tokens: from the cache, their slots and positions on the device,
and a bound on the length of each one's history."""


class GatherAttention:
    """Each token over its own slot's history, in plain torch. Slot -1 is padding."""

    def __init__(
        self, cache: PagedCache, slots: Tensor, positions: Tensor, lengths: Sequence[int]
    ) -> None:
        self._cache, self._places = cache, cache.places(slots, positions)
        self._batches: list[tuple[Tensor, Tensor, Tensor]] = []
        # Histories of like length go together, since each is padded to its batch's longest.
        order = sorted(range(len(lengths)), key=lambda token: -lengths[token])
        while order:
            pages = pages_for(lengths[order[0]])
            count = max(1, GATHER_TOKENS // (pages * PAGE))
            tokens, order = to_device(order[:count], cache.device), order[count:]
            self._batches.append((tokens, cache.table[slots[tokens], :pages], positions[tokens]))
        self._masks: dict[int, list[Tensor]] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        self._cache.store(layer, key, value, *self._places)
        if window not in self._masks:
            self._masks[window] = [
                causal_mask(positions, pages.shape[1] * PAGE, window, query.dtype)[:, None, None]
                for _, pages, positions in self._batches
            ]
        # The query heads that share a key head go in as one short sequence, so keys are read once.
        asked = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
        output: Tensor = asked.new_empty(*asked.shape[:-1], value.shape[-1])
        for (tokens, pages, _), mask in zip(self._batches, self._masks[window], strict=True):
            keys, values = self._cache.gather(layer, pages)
            output[tokens] = scaled_dot_product_attention(
                asked[tokens], keys, values, mask, scale=scale
            )
        return output.flatten(1, 2)[None]


class PagedAttention:
    """The attention of one step: `decode` for the decoding tokens, then each prefill."""

    def __init__(
        self, cache: PagedCache, step: Step, positions: Tensor, decode: TokenAttention
    ) -> None:
        self._cache, self._step, count = cache, step, step.decoding
        slots, lengths = to_device(step.slots, cache.device), step.positions[:count]
        self._decode = decode(cache, slots[:count], positions[:count], [n + 1 for n in lengths])
        self._places = cache.places(slots[count:], positions[count:])
        self._positions = positions
        self._masks: dict[tuple[int, int], Tensor] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        cache, outputs = self._cache, []
        if at := self._step.decoding:
            q, k, v = (each[:, :, :at] for each in (query, key, value))
            outputs.append(self._decode(layer, q, k, v, scale, window)[0])
        if self._step.prefills:
            # All at once, since a prefill may share pages that an earlier one fills.
            cache.store(layer, key[:, :, at:], value[:, :, at:], *self._places)
        for each in self._step.prefills:
            own, pages = slice(at, at + each.stop - each.start), pages_for(each.stop)
            if (at, window) not in self._masks:
                self._masks[at, window] = causal_mask(
                    self._positions[own], pages * PAGE, window, query.dtype
                )
            keys, values = cache.gather(layer, cache.table[each.slot, :pages])
            mask = self._masks[at, window]
            outputs.append(masked_attention(query[0, :, own], keys, values, mask, scale))
            at = own.stop
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None]
