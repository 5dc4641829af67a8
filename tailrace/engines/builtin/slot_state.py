"""The states whose size does not grow with a sequence: sliding windows and recurrent layers.

Each slot has its own, on a CPU and a GPU alike. A branch gets a copy, and a new sequence overwrites
what the slot held. They cannot be cut back, which limits the prefixes that a new row can reuse.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tailrace.engines.builtin.step import Copy, Prefill, Step
from tailrace.models.adapter import LayerKinds
from tailrace.models.devices import lazy_zeros, to_device
from tailrace.models.packed.attention import (
    Attention,
    Scoring,
    additive_mask,
    decoding_attention,
    masked_attention,
)
from tailrace.models.packed.delta_net import convolve
from tailrace.models.packed.delta_rule import ChunkedDeltaRule, DeltaInputs, delta_step


class SlotStates:
    """Holds those states for every slot. The `shelved` slots that follow are in host memory."""

    def __init__(self, kinds: LayerKinds, longest: int, slots: int, shelved: int = 0) -> None:
        self.slots, windows = slots, kinds.sliding(longest)
        self.rings = {
            layer: [
                lazy_zeros(e.device, e.dtype, slots, len(e), window, e.shape[1])
                for e in kinds.attending[layer]
            ]
            for layer, window in windows.items()
        }
        """Keys and values, `[slots, heads, window, size]`. Position `p` is at `p % window`."""
        self.recurrent = {
            layer: [lazy_zeros(each.device, each.dtype, slots, *each.shape) for each in states]
            for layer, states in kinds.recurrent.items()
        }
        """A convolution's last inputs, and the delta rule's matrices."""
        self.cut_until = 0 if self.recurrent else min(windows.values(), default=math.inf)
        """A row with more tokens than this cannot be cut back."""
        self._shelves = {
            each: lazy_zeros(torch.device("cpu"), each.dtype, max(1, shelved), *each.shape[1:])
            for pair in (*self.rings.values(), *self.recurrent.values())
            for each in pair
        }

    def __bool__(self) -> bool:
        return bool(self._shelves)

    def prepare(self, step: Step) -> None:
        """Moves and branches the step's rows, as if all sources were read first."""
        if not (self and step.copies):
            return
        longest = max(each.length for each in step.copies)
        parts = [(e, longest) for pair in self.rings.values() for e in pair]
        parts += [(e, e.shape[2]) for pair in self.recurrent.values() for e in pair]
        routes: dict[tuple[bool, bool], list[Copy]] = defaultdict(list)
        for each in step.copies:
            routes[each.source >= self.slots, each.target >= self.slots].append(each)
        devices = parts[0][0].device, torch.device("cpu")
        places = {
            (a, b): (
                to_device([each.source - a * self.slots for each in copies], devices[a]),
                to_device([each.target - b * self.slots for each in copies], devices[b]),
            )
            for (a, b), copies in routes.items()
        }
        for tensor, used in parts:
            homes = tensor[:, :, :used], self._shelves[tensor][:, :, :used]
            read = [homes[a].index_select(0, sources) for (a, _), (sources, _) in places.items()]
            for ((_, b), (_, targets)), rows in zip(places.items(), read, strict=True):
                homes[b].index_copy_(0, targets, rows.to(devices[b]))


class StateMixer:
    """One step's attention and recurrence. It leaves layers without a slot state to `others`.

    The first `decoding` tokens belong to slots 0, 1, ..., the prefills follow, and any further
    tokens are padding. No decoding token is at a position of `length` or more.
    """

    def __init__(
        self,
        states: SlotStates,
        others: Attention,
        positions: Tensor,
        decoding: int,
        length: int,
        prefills: Sequence[Prefill] = (),
    ) -> None:
        self._states, self._others, self._positions = states, others, positions
        self._decoding, self._length = decoding, length
        self._prefills, at = [], decoding
        for each in prefills:
            self._prefills.append((each, slice(at, at := at + each.stop - each.start)))
        if prefills and states.recurrent:
            self._rule = ChunkedDeltaRule([e.stop - e.start for e in prefills], positions.device)
            self._slots = to_device([each.slot for each in prefills], positions.device)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        if not (rings := self._states.rings.get(layer)):
            return self._others(layer, query, key, value, scoring)
        outputs, window = [], scoring.window
        if rows := self._decoding:
            positions, length = self._positions[:rows], min(window, self._length)
            slots, places = (torch.arange(n, device=key.device) for n in (rows, length))
            for ring, new in zip(rings, (key, value), strict=True):
                ring[slots, :, positions % window] = new[0, :, :rows].transpose(0, 1)
            mask = additive_mask(places <= positions[:, None], query.dtype)
            keys, values = (each[:rows, :, :length] for each in rings)
            asked = query[0, :, :rows].transpose(0, 1)
            outputs.append(decoding_attention(asked, keys, values, mask, scoring))
        for prefill, own in self._prefills:
            seen = torch.arange(max(0, prefill.start - window + 1), prefill.stop, device=key.device)
            pairs = zip(rings, (key, value), strict=True)
            keys, values = (_extend(ring, new[0, :, own], prefill, seen) for ring, new in pairs)
            distance = self._positions[own, None] - seen
            mask = additive_mask((distance >= 0) & (distance < window), query.dtype)
            outputs.append(masked_attention(query[0, :, own], keys, values, mask, scoring))
        return self._joined(outputs)[None]

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        last, outputs = self._states.recurrent[layer][0], []
        if rows := self._decoding:
            both = torch.cat([last[:rows], inputs[:rows, None]], 1)
            last[:rows] = both[:, 1:]
            outputs.append(convolve(both, weight)[:, 0])
        for prefill, own in self._prefills:
            if prefill.start == 0:
                last[prefill.slot] = 0
            both = torch.cat([last[prefill.slot], inputs[own]])
            last[prefill.slot] = both[prefill.stop - prefill.start :]
            outputs.append(convolve(both, weight))
        return self._joined(outputs)

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Tensor:
        states, outputs = self._states.recurrent[layer][1], []
        if rows := self._decoding:
            outputs.append(delta_step(inputs.take(slice(rows)), states[:rows]))
        if self._prefills:
            for prefill in (each for each, _ in self._prefills if each.start == 0):
                states[prefill.slot] = 0
            prompts = inputs.take(slice(rows, None))
            output, states[self._slots] = self._rule(prompts, states[self._slots], final=True)
            outputs.append(output)
        return self._joined(outputs)

    def _joined(self, outputs: list[Tensor]) -> Tensor:
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        if padding := len(self._positions) - len(output):
            return nn.functional.pad(output, (0, 0) * (output.ndim - 1) + (0, padding))
        return output


def _extend(ring: Tensor, new: Tensor, prefill: Prefill, seen: Tensor) -> Tensor:
    """Stores a prefill's keys or values, and returns those at the positions that it has `seen`."""
    own, window = ring[prefill.slot], ring.shape[2]
    if prefill.donor is not None:
        own[:, : prefill.start] = ring[prefill.donor, :, : prefill.start]
    both = torch.cat([own[:, seen[: -new.shape[1]] % window], new], 1)
    own[:, seen[-window:] % window] = both[:, -window:]
    return both
