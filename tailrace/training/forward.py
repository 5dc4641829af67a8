"""The trainer's forward pass over a micro-batch: on the fast path, or on the general one."""

from collections.abc import Callable
from collections.abc import Sequence as Many

import numpy as np
import torch
from torch import Tensor

from tailrace.models.adapter import Mixers
from tailrace.models.decoder import Decoder, Trial
from tailrace.models.devices import to_device
from tailrace.models.packed.attention import Attention
from tailrace.training.packing import Ints, Pack, Sequence, pack
from tailrace.training.recurrence import TreeRecurrence

MakeAttention = Callable[[Pack, torch.device], Attention]


def outputs_at(
    decoder: Decoder, attention: MakeAttention, packed: Pack, sources: Ints
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The outputs of these packed tokens, and the function that turns some into fp32 logits.

    On the general path the pack must be a single sequence.
    """
    device = decoder.device
    if decoder.is_packed:
        inputs = decoder.inputs(packed.tokens, packed.positions, packed.stretches)
        hidden = decoder.hidden(
            inputs, Mixers(attention(packed, device), TreeRecurrence(packed, device))
        )
        return hidden[to_device(sources, device)], decoder.logits
    (sequence,), from_end = packed.sequences, sources - len(packed.tokens)
    ids = to_device(packed.tokens[None], device)
    logits = decoder.call(ids, sequence.seen_images, -int(from_end.min())).logits[0]
    return logits[to_device(from_end, device)], Tensor.float


def packed_logits(decoder: Decoder, attention: MakeAttention, trials: Many[Trial]) -> Tensor:
    """A `LastLogits`. A token follows each sequence, so that a model which looks ahead differs."""
    sequences = [
        Sequence(np.array([*ids, ids[0], 0]), np.arange(2) + len(ids), {}, images)
        for ids, images in trials
    ]
    found: dict[Sequence, Tensor] = {}
    for packed in pack(sequences, 1 << 30 if decoder.is_packed else 0):
        outputs, head = outputs_at(decoder, attention, packed, packed.sources[::2])
        found |= dict(zip(packed.sequences, head(outputs), strict=True))
    return torch.stack([found[each] for each in sequences])
