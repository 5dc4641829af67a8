"""The forward pass of a scheduler's step: on the fast path, or on the general one."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from tailrace.core.records import Sampling
from tailrace.engines.builtin.graphs import Graphs
from tailrace.engines.builtin.kernels import cpu
from tailrace.engines.builtin.paged_cache import (
    PAGE,
    GatherAttention,
    PagedAttention,
    PagedCache,
    TokenAttention,
)
from tailrace.engines.builtin.scheduler import Scheduler, Sharing
from tailrace.engines.builtin.slot_state import SlotStates, StateMixer
from tailrace.engines.builtin.speculation import Speculator
from tailrace.engines.builtin.step import Row, Step
from tailrace.engines.protocol import Request
from tailrace.models.adapter import LayerKinds, Mixers
from tailrace.models.decoder import Decoder, Trial
from tailrace.models.devices import to_device
from tailrace.models.packed.attention import Attention

TRIAL_SLOTS = 4
MAX_BATCH_TOKENS = 2048
BRANCHING = ("reorder_cache", "batch_select_indices")
"""The methods by which a cache of `transformers` may repeat and drop sequences."""
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


Kernels = Literal["cpu", "graphs"] | None


def token_attention(device: torch.device, kernels: Kernels) -> TokenAttention:
    """Chooses how decoding tokens attend to the cache: by a kernel, or in plain torch."""
    if kernels == "cpu":
        return cpu.KernelAttention
    if kernels and device.type == "cuda":
        # Triton comes only with a torch that is built for GPUs.
        from tailrace.engines.builtin.kernels.gpu import KernelAttention

        return KernelAttention
    return GatherAttention


class PackedForward:
    """The fast path: all of a step's tokens in one pass, over Tailrace's own caches."""

    def __init__(
        self,
        decoder: Decoder,
        kinds: LayerKinds,
        slots: int,
        tokens: int,
        shelved: int = 0,
        kernels: Kernels = None,
    ) -> None:
        """Makes caches for `slots` running sequences and `shelved` ended ones, of so many `tokens`
        in all."""
        self._decoder, model, slots = decoder, decoder.plan, max(slots, TRIAL_SLOTS)
        self.states = SlotStates(kinds, model.longest, slots, shelved)
        shapes = {n: each for n, each in kinds.attending.items() if n not in self.states.rings}
        length = min(model.context, tokens)
        self.cache = PagedCache(shapes, slots, length, tokens, decoder.device, shelved)
        self.sharing = Sharing(PAGE, self.states.cut_until, range(slots, slots + shelved))
        self._decode = token_attention(decoder.device, kernels)
        self.graphs: Graphs | None = None
        if kernels == "graphs":
            self.graphs = Graphs(decoder, self.cache, self.states, self._decode)

    def logits(self, step: Step) -> Tensor:
        """`[the step's scored tokens, vocabulary]`."""
        decoder = self._decoder
        self.cache.prepare(step)
        self.states.prepare(step)
        if self.graphs and self.graphs.serves(step):
            hidden = self.graphs.hidden(step)
        else:
            inputs = decoder.inputs(step.tokens, step.positions, step.stretches)
            hidden = decoder.hidden(inputs, self._mixers(step))
        return decoder.logits(hidden[to_device(step.scored_at, decoder.device, torch.long)])

    def _mixers(self, step: Step) -> Mixers:
        positions = to_device(step.positions, self._decoder.device)
        attention: Attention
        is_short = len(step.tokens) <= cpu.MAX_TOKENS and step.has_short_prefills
        if self._decode is cpu.KernelAttention and is_short:
            attention = cpu.KernelAttention(self.cache, torch.tensor(step.slots), positions)
        else:
            attention = PagedAttention(self.cache, step, positions, self._decode)
        length = max(step.positions[: step.decoding], default=0) + 1
        mixer = StateMixer(self.states, attention, positions, step.decoding, length, step.prefills)
        return Mixers(mixer if self.states.rings else attention, mixer)


@dataclass(eq=False)
class _Batch:
    """Rows of equal length, with the cache that `transformers` made for them."""

    cache: dict[str, Any]
    """Under the keyword by which the model takes it."""
    size: int
    rope_deltas: list[Any]


class GeneralForward:
    """The general path: a call of the whole model for each batch of rows that have one length.

    So there is no padding, through which a state could leak. A group's answers stay in one batch.
    """

    sharing = graphs = None

    def __init__(self, decoder: Decoder, branching: str | None) -> None:
        """Without one of `BRANCHING` it has no cache, and computes rows from their first tokens."""
        self._decoder, self._branching = decoder, branching or ""
        # Qwen's vision models keep a sequence's shift of positions in themselves.
        self._shifted = [each for each in decoder.model.modules() if hasattr(each, "rope_deltas")]
        rope = getattr(decoder.adapter.text, "rope_parameters", None) or {}
        is_long = rope.get("rope_type") == "longrope"
        self._stale_after = rope.get("original_max_position_embeddings") if is_long else None
        """The length beyond which all keys are rotated in another way."""

    def logits(self, step: Step) -> Tensor:
        """`[sampled rows, vocabulary]`."""
        batches: dict[Any, list[Row]] = defaultdict(list)
        counts: Counter[int] = Counter()
        for row in step.sampled:
            if row.slot >= step.decoding or len(row.tokens) - 1 == self._stale_after:
                row.state = None
            # Equal lengths are prefilled together, up to a limit.
            length = len(row.tokens)
            alike = row if row.images else (length, counts[length] // MAX_BATCH_TOKENS)
            counts[length] += 0 if row.state else length
            batches[row.state[0] if row.state else alike].append(row)
        logits = {
            row: each
            for rows in batches.values()
            for row, each in zip(rows, self._call(rows), strict=True)
        }
        return torch.stack([logits[row] for row in step.sampled]).float()

    def _call(self, rows: list[Row]) -> Tensor:
        device, first = self._decoder.device, rows[0]
        batch = first.state[0] if first.state else _Batch({}, 0, [None] * len(self._shifted))
        if first.state and (places := [row.state[1] for row in rows]) != [*range(batch.size)]:
            for cache in batch.cache.values():
                getattr(cache, self._branching)(to_device(places, device))
        for module, deltas in zip(self._shifted, batch.rope_deltas, strict=True):
            module.rope_deltas = deltas
        ids = to_device([row.tokens[-1 if row.state else 0 :].tolist() for row in rows], device)
        images = () if first.state else first.images
        options = {"use_cache": bool(self._branching), **batch.cache}
        if first.state and "position_ids" in self._decoder.keywords and not self._shifted:
            options["position_ids"] = torch.full_like(ids, len(first.tokens) - 1)
        output = self._decoder.call(ids, images, 1, **options)
        if self._branching:
            if not (name := next((each for each in _CACHE_NAMES if each in output), None)):
                raise NotImplementedError("it returns no cache")
            batch = _Batch({name: output[name]}, len(rows), [e.rope_deltas for e in self._shifted])
            for place, row in enumerate(rows):
                row.state = batch, place
        logits: Tensor = output.logits[:, -1]
        return logits


Forward = PackedForward | GeneralForward


def scheduler_for(
    forward: Forward,
    sequences: int,
    prefill: int,
    stop_ids: Sequence[int],
    tokens: float,
    speculator: Speculator | None = None,
) -> Scheduler:
    """Makes a scheduler whose steps this forward pass can compute."""
    prefill = prefill if isinstance(forward, PackedForward) else 1 << 62
    return Scheduler(sequences, prefill, stop_ids, tokens, forward.sharing, speculator)


def decoded_logits(forward: Forward, trials: Sequence[Trial]) -> Tensor:
    """A `LastLogits`: it prefills the sequences, and decodes the last two tokens of each."""
    scheduler = scheduler_for(forward, len(trials), 1 << 62, (), math.inf)
    for number, (ids, images) in enumerate(trials):
        scheduler.submit(number, Request(ids[:-2], 3, Sampling(), 0, images))
    for at in (-2, -1):
        forward.logits(step := scheduler.schedule())
        members = (each.request for row in step.sampled for each in row.members)
        scheduler.advance(step, [(trials[number].ids[at], 0.0, {}) for number in members])
    rows = zip((step := scheduler.schedule()).sampled, forward.logits(step), strict=True)
    logits = {member.request: each for row, each in rows for member in row.members}
    return torch.stack([logits[number] for number in range(len(trials))])
