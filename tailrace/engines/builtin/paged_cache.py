"""The paged KV cache, and attention over it in plain torch.

A table gives each slot's pages in order. A full page never changes, so slots with a common prefix
share it, and moving a row to another slot moves only its line of the table.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tailrace.engines.builtin.step import Step
from tailrace.models.devices import lazy_zeros, to_device
from tailrace.models.packed.attention import (
    Attention,
    Scoring,
    additive_mask,
    decoding_attention,
    masked_attention,
)

PAGE = 16
"""Tokens in a page."""
GATHER_TOKENS = 1 << 16
"""`GatherAttention` copies histories out of their pages, about this many tokens at a time."""

Shapes = Mapping[int, tuple[Tensor, Tensor]]
"""For each layer, one token's key and value: `[heads, size]` each."""
TokenAttention = Callable[["PagedCache", Tensor, Tensor, Sequence[int]], Attention]
"""Makes the attention of single tokens: from the cache, their slots and positions on the device,
and a bound on the length of each one's history."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def causal_mask(positions: Tensor, length: int, window: int, dtype: torch.dtype) -> Tensor:
    """The additive attention mask, `[tokens, length]`, of tokens at these positions."""
    keys = torch.arange(length, device=positions.device)
    visible = keys <= positions[:, None]
    if window:
        visible &= keys > positions[:, None] - window
    return additive_mask(visible, dtype)


class PageTable:
    """Which pages each slot holds, on the host. Page 0 stands for none, and is never given out."""

    def __init__(self, slots: int, length: int, tokens: int) -> None:
        """Has pages for `tokens` in all, in sequences of up to `length`."""
        self.lines = np.zeros((slots, pages_for(length)), np.int32)
        self.pages = 1 + pages_for(tokens) + slots  # Each slot's last page may be nearly empty.
        self.opened = 1
        """No page from this one on has been used. It rises only when few of the others are free."""
        self._filled = np.zeros(slots, np.int64)
        self._free: list[int] = []

    @property
    def width(self) -> int:
        """The number of pages in the longest line."""
        return int(self._filled.max())

    def update(self, step: Step) -> list[tuple[int, int]]:
        """Gives each of the step's tokens a place. Returns the pages to copy, as (from, to)."""
        if step.copies:
            used = self.lines[:, : self.width]
            sources, targets = np.transpose([(each.source, each.target) for each in step.copies])
            used[targets], self._filled[targets] = used[sources], self._filled[sources]
        needed = np.zeros_like(self._filled)
        needed[list(step.held)] = [pages_for(each) for each in step.held.values()]
        for slot in np.flatnonzero(self._filled > needed).tolist():
            self.lines[slot, needed[slot] : self._filled[slot]] = 0
        self._filled = needed

        # A page that is still being filled cannot be shared, so a copied row gets its own.
        unfilled = [(e.target, e.length // PAGE) for e in step.copies if e.length % PAGE]
        pages = [int(self.lines[place]) for place in unfilled]
        for place in unfilled:
            self.lines[place] = 0
        copies = [(page, self._fill(*place)) for page, place in zip(pages, unfilled, strict=True)]

        for slot, position in zip(step.slots[: step.before_prefills], step.positions, strict=False):
            if position % PAGE == 0:
                self._fill(slot, position // PAGE)
        for each in step.prefills:
            first = pages_for(each.start)
            if each.donor is not None:
                self.lines[each.slot, :first] = self.lines[each.donor, :first]
            for index in range(first, pages_for(each.stop)):
                self._fill(each.slot, index)
        return copies

    def _fill(self, slot: int, index: int) -> int:
        self._filled[slot] = index + 1
        if not self._free:
            # Nothing is freed one by one: a page is free when no line names it any more.
            named = np.bincount(self.lines[:, : self.width].ravel(), minlength=self.opened)
            free = (np.flatnonzero(named[1:] == 0) + 1).tolist()
            opened = min(self.pages, self.opened + max(0, 1 + self.opened // 16 - len(free)))
            self._free, self.opened = [*free, *range(self.opened, opened)][::-1], opened
        page = self.lines[slot, index] = self._free.pop()
        return page


class PagedCache:
    """A paged KV cache. `layers` has each layer's keys and values, `[pages, heads, PAGE, size]`."""

    def __init__(
        self,
        shapes: Shapes,
        slots: int,
        length: int,
        tokens: int,
        device: torch.device,
        shelved: int = 0,
    ) -> None:
        """Makes room for `tokens` in all, in sequences of up to `length`.

        After the `slots` come so many `shelved` ones, whose rows do not run.
        """
        self.slots, self.length, self.device = slots, length, device
        self.pages = PageTable(slots + shelved, length, tokens)
        self.table = torch.zeros(slots + 1, pages_for(length), dtype=torch.int32, device=device)
        """The running slots' pages, and an empty line for the slot -1 of padding. Its address
        stays, for CUDA graphs."""
        self.layers: dict[int, list[Tensor]] = {layer: list(pair) for layer, pair in shapes.items()}
        self._blocks, alike = [], defaultdict(list)
        for layer, pair in shapes.items():
            for side, like in enumerate(pair):
                alike[like.shape, like.dtype].append((layer, side))
        for ((heads, size), dtype), members in alike.items():
            # Zeros, because a masked NaN would still spoil a sum.
            block = lazy_zeros(device, dtype, len(members), self.pages.pages, heads, PAGE, size)
            self._blocks.append(block)
            for (layer, side), tensor in zip(members, block, strict=True):
                self.layers[layer][side] = tensor

    def prepare(self, step: Step) -> None:
        """Moves and branches the step's rows, and makes room for its tokens."""
        if copies := self.pages.update(step):
            sources, targets = to_device(copies, self.device).T
            for block in self._blocks:
                block.index_copy_(1, targets, block.index_select(1, sources))
        used = slice(max(step.slots) + 1), slice(pages_for(max(step.positions) + 1))
        self.table[used].copy_(to_device(self.pages.lines[used], self.device))

    def store(self, layer: int, key: Tensor, value: Tensor, pages: Tensor, at: Tensor) -> None:
        """Writes `[1, heads, tokens, size]` each. A token has a page, and a place `at` in it."""
        for stored, new in zip(self.layers[layer], (key, value), strict=True):
            stored[pages, :, at] = new[0].transpose(0, 1)

    def places(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's page and its place in that page, as `store` takes them."""
        return self.table[slots, positions // PAGE].long(), positions % PAGE

    def gather(self, layer: int, pages: Tensor) -> list[Tensor]:
        """Copies out the keys and values of `[..., pages]`, as `[..., heads, tokens, size]`."""
        keys, values = self.layers[layer]
        places = pages[..., None, :], torch.arange(keys.shape[1], device=self.device)[:, None]
        return [keys[places].flatten(-3, -2), values[places].flatten(-3, -2)]


class GatherAttention:
    """Attends each token over its slot's history, in plain torch. Slot -1 is padding."""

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
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        self._cache.store(layer, key, value, *self._places)
        if (window := scoring.window) not in self._masks:
            self._masks[window] = [
                causal_mask(positions, pages.shape[1] * PAGE, window, query.dtype)
                for _, pages, positions in self._batches
            ]
        asked = query[0].transpose(0, 1)
        output: Tensor = asked.new_empty(*asked.shape[:-1], value.shape[-1])
        for (tokens, pages, _), mask in zip(self._batches, self._masks[window], strict=True):
            keys, values = self._cache.gather(layer, pages)
            output[tokens] = decoding_attention(asked[tokens], keys, values, mask, scoring)
        return output[None]


class PagedAttention:
    """The attention of one step: `decode` for decoded and drafted tokens, then each prefill."""

    def __init__(
        self, cache: PagedCache, step: Step, positions: Tensor, decode: TokenAttention
    ) -> None:
        self._cache, self._step, count = cache, step, step.before_prefills
        slots, lengths = to_device(step.slots, cache.device), step.positions[:count]
        self._decode = decode(cache, slots[:count], positions[:count], [n + 1 for n in lengths])
        self._places = cache.places(slots[count:], positions[count:])
        self._positions, self._count = positions, count
        self._masks: dict[tuple[int, int], Tensor] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        cache, window, outputs = self._cache, scoring.window, []
        if at := self._count:
            q, k, v = (each[:, :, :at] for each in (query, key, value))
            outputs.append(self._decode(layer, q, k, v, scoring)[0])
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
            outputs.append(masked_attention(query[0, :, own], keys, values, mask, scoring))
            at = own.stop
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None]
