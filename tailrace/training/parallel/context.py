"""Context parallelism: several ranks compute one micro-batch, each a stretch of its tokens.

Only attention needs the other tokens. Around it the ranks trade their tokens for heads, so each
attends over the whole pack with its share of the heads. This is Ulysses (arXiv 2309.14509).
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch import Tensor, nn

from tailrace.models.adapter import PackedInputs
from tailrace.models.devices import to_device
from tailrace.models.packed.attention import Attention, Scoring
from tailrace.training.packing import Ints


@dataclass(frozen=True)
class Context:
    """One rank's place among those that share its micro-batches. By default it is alone."""

    index: int = 0
    size: int = 1
    group: Any = None

    def stretch(self, tokens: int) -> range:
        """This rank's part of so many tokens. All are equally long, so it may reach past them."""
        length = -(-tokens // self.size)
        return range(self.index * length, (self.index + 1) * length)

    def split(self, inputs: PackedInputs, attention: Attention) -> tuple[PackedInputs, Attention]:
        """A whole pack's inputs and attention, as this rank runs the model with them."""
        if self.size == 1:
            return inputs, attention
        tokens = len(inputs.ids)
        own = self.stretch(tokens)
        # The padding repeats the last token. Attention leaves it out, and nothing reads it.
        rows = torch.arange(own.start, own.stop, device=inputs.ids.device).clamp(max=tokens - 1)
        return inputs.take(rows), _AcrossRanks(self, attention, tokens)

    def join(self, values: Tensor, places: Ints, count: int) -> Tensor:
        """Puts each rank's rows at their `places` among `count`, and gives every rank the whole.

        The gradient reaches only a rank's own rows. So if all compute the same loss from the
        whole, their gradients add up to that of one rank. Rows beyond `places` are dropped.
        """
        whole = values.new_zeros(count, *values.shape[1:])
        whole = whole.index_copy(0, to_device(places, values.device), values[: len(places)])
        if self.size > 1:
            torch.distributed.all_reduce(whole.detach(), group=self.group)
        return whole

    def among(self, sources: Ints, tokens: int) -> tuple[Ints, Ints]:
        """Which `sources` of a pack lie in this rank's stretch, and where in it.

        A rank that has none is given its first token all the same. It must go through the head
        and the backward pass, since the others wait for its part in their collectives.
        """
        own = self.stretch(tokens)
        places = np.flatnonzero((own.start <= sources) & (sources < own.stop))
        return places, sources[places] - own.start if len(places) else np.zeros(1, np.int64)


ALONE = Context()


@dataclass(frozen=True)
class _AcrossRanks:
    """An `Attention` for one rank's stretch, made of one for the whole pack of `tokens`."""

    context: Context
    whole: Attention
    tokens: int

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        size, length = self.context.size, query.shape[2]
        # Key heads are repeated until each rank can have those that its query heads read.
        if (copies := size // math.gcd(size, key.shape[1])) > 1:
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        if scoring.sinks is not None:
            scoring = scoring._replace(sinks=scoring.sinks.chunk(size)[self.context.index])
        query, key, value = (self._own_heads(each.to(value.dtype)) for each in (query, key, value))
        output = self.whole(layer, query, key, value, scoring)[0]
        output = nn.functional.pad(output, (0, 0, 0, 0, 0, size * length - self.tokens))
        return self._exchange(output.unflatten(0, (size, length))).movedim(0, 1).flatten(1, 2)[None]

    def _own_heads(self, states: Tensor) -> Tensor:
        """From `[1, heads, own tokens, size]` to `[1, own heads, tokens, size]`."""
        by_rank = states[0].unflatten(0, (self.context.size, -1)).transpose(1, 2)
        return self._exchange(by_rank).flatten(0, 1)[: self.tokens].transpose(0, 1)[None]

    def _exchange(self, parts: Tensor) -> Tensor:
        received: Tensor = _all_to_all(parts, self.context.group)
        return received


class _AllToAll(torch.autograd.Function):
    """Sends row `n` to rank `n`, and returns a row from each. Gradients go back the same way."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group, received = group, parts.new_empty(parts.shape)
        torch.distributed.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, ctx.group), None


_all_to_all: Any = _AllToAll.apply
