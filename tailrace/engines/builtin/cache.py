"""The KV cache, and attention over it."""

import math
import mmap

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tailrace.engines.builtin.scheduler import Prefill, Step
from tailrace.models.decoder import masked_attention


class KVCache:
    """For each layer, keys and values of `[slots, heads, length, size]`.

    A layer's tensors are made when it is first seen, since only then are its shapes known.
    """

    def __init__(self, slots: int, length: int) -> None:
        self.slots, self.length = slots, length
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def layer(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            self._layers[layer] = self._allocate(key), self._allocate(value)
        return self._layers[layer]

    def bytes_per_token(self) -> int:
        tensors = [tensor for pair in self._layers.values() for tensor in pair]
        return sum(tensor[0, :, 0].numel() * tensor.itemsize for tensor in tensors)

    def reserve(self, length: int) -> None:
        """Makes room for a sequence that is longer than any that was foreseen."""
        if length <= self.length:
            return
        held, self.length = self.length, length + length // 4
        for layer, old in self._layers.items():
            new = self._layers[layer] = self._allocate(old[0]), self._allocate(old[1])
            for target, source in zip(new, old, strict=True):
                target[:, :, :held] = source

    def _allocate(self, like: Tensor) -> Tensor:
        # Zeros, because a masked NaN would still spoil a sum.
        shape = (self.slots, like.shape[1], self.length, like.shape[3])
        if like.device.type != "cpu":
            return like.new_zeros(shape)
        # Mapped pages take memory only once they are written.
        memory = mmap.mmap(-1, math.prod(shape) * like.itemsize, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(memory, dtype=like.dtype).view(shape)


class CachedAttention:
    """The attention of one step: it moves rows, stores the new keys and values, and attends."""

    def __init__(self, cache: KVCache, step: Step, device: torch.device) -> None:
        self._cache, self._step, self._device = cache, step, device
        self._slots = torch.arange(step.decoding, device=device)
        self._positions = torch.tensor(step.positions, device=device)
        self._decode_positions = self._positions[: step.decoding]
        self._decode_length = max(step.positions[: step.decoding], default=0) + 1
        self._sources = torch.tensor([copy.source for copy in step.copies], device=device)
        self._targets = torch.tensor([copy.target for copy in step.copies], device=device)
        self._copy_length = max((copy.length for copy in step.copies), default=0)
        self._masks: dict[tuple[int, int], Tensor] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        keys, values = self._cache.layer(layer, key, value)
        if length := self._copy_length:
            for stored in (keys[:, :, :length], values[:, :, :length]):
                # All sources are read before a target is written: rows may swap places.
                stored.index_copy_(0, self._targets, stored.index_select(0, self._sources))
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
