"""The trainer's recurrent layers over a pack's tree of tokens.

The tree is cut into runs without a branch. Each run starts from the states after its parent, so a
shared prefix is computed once, and the gradients of all its branches flow back through it.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tailrace.models.devices import to_device
from tailrace.models.packed.delta_net import convolve
from tailrace.models.packed.delta_rule import ChunkedDeltaRule, DeltaInputs
from tailrace.training.packing import Ints, Pack


class _Wave(NamedTuple):
    """Runs that are computed together, since all their parents are in earlier waves."""

    tokens: Ints
    rule: ChunkedDeltaRule
    parents: list[int]
    """For each run, its parent's place among the runs of the earlier waves, from 1; 0 is none."""


class TreeRecurrence:
    """A `Recurrence` for a pack. It does no work until a model has a layer that calls it."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self._pack, self._device = pack, device
        self._lineages: dict[int, tuple[Tensor, Tensor]] = {}

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        if (before := len(weight) - 1) not in self._lineages:
            self._lineages[before] = self._lineage(before)
        spread, own = self._lineages[before]
        padded = nn.functional.pad(inputs, (0, 0, 1, 0))
        return convolve(padded.index_select(0, spread), weight).index_select(0, own)

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Tensor:
        (order, back), waves = self._order, self._waves
        sizes = [len(each.tokens) for each in waves]
        parts = zip(*(each.index_select(0, order).split(sizes) for each in inputs), strict=True)
        states = [inputs.decay.new_zeros(*inputs.key.shape[1:], inputs.value.shape[-1])]
        outputs = []
        for wave, part in zip(waves, parts, strict=True):
            first, has_children = (
                torch.stack([states[n] for n in wave.parents]),
                wave is not waves[-1],
            )
            output, after = wave.rule(DeltaInputs(*part), first, has_children)
            outputs.append(output)
            states += after.unbind() if has_children else ()
        return torch.cat(outputs).index_select(0, back)

    @cached_property
    def _runs(self) -> tuple[Ints, Ints, Ints]:
        """Each run's first token, its end, and the token before it in its sequence, or -1."""
        positions, ends = self._pack.positions, self._pack.subtree_ends
        # A run goes on while the next token is the only child of this one.
        is_start = np.append(True, (np.diff(positions) != 1) | (np.diff(ends) != 0))
        starts = np.flatnonzero(is_start)
        stops = np.append(starts[1:], len(positions))
        parents, last_at = [], {-1: -1}
        for start, stop in zip(starts, stops, strict=True):
            parents.append(last_at[positions[start] - 1])
            last_at[positions[stop - 1]] = stop - 1
        return starts, stops, np.array(parents)

    def _lineage(self, before: int) -> tuple[Tensor, Tensor]:
        """The tokens, from 1, with each run's `before` ancestors ahead of it; and where the
        convolution of that row has each token's output."""
        starts, stops, parents = self._runs
        parent_of = np.arange(-1, stops[-1])
        parent_of[starts], parent_of[-1] = parents, -1
        spread = []
        for start, stop in zip(starts, stops, strict=True):
            ancestors = [start]
            for _ in range(before):
                ancestors.append(parent_of[ancestors[-1]])
            spread += [np.array(ancestors[:0:-1], np.int64), np.arange(start, stop)]
        own = np.arange(stops[-1]) + before * np.repeat(np.arange(len(starts)), stops - starts)
        return to_device(np.concatenate(spread) + 1, self._device), to_device(own, self._device)

    @cached_property
    def _waves(self) -> list[_Wave]:
        """Waves go by the distance from the leaves, so that the long answers all share the last."""
        starts, stops, parent_tokens = self._runs
        parents = np.searchsorted(starts, parent_tokens, "right") - 1
        heights = np.zeros(len(starts) + 1, np.int64)
        for run in reversed(range(len(starts))):
            heights[parents[run]] = max(heights[parents[run]], heights[run] + 1)
        waves, places = [], {-1: 0}
        for height in reversed(range(heights[-1])):
            runs = np.flatnonzero(heights[:-1] == height)
            tokens = np.concatenate([np.arange(starts[run], stops[run]) for run in runs])
            rule = ChunkedDeltaRule((stops - starts)[runs].tolist(), self._device)
            waves.append(_Wave(tokens, rule, [places[each] for each in parents[runs]]))
            places |= {run: place for place, run in enumerate(runs.tolist(), len(places))}
        return waves

    @cached_property
    def _order(self) -> tuple[Tensor, ...]:
        """The tokens wave by wave, and the way back."""
        order = np.concatenate([each.tokens for each in self._waves])
        return to_device(np.stack([order, np.argsort(order)]), self._device).unbind()
