"""The trainer's forward pass over a micro-batch: on the fast path, or on the general one."""

from collections.abc import Callable
from collections.abc import Sequence as Many

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tailrace.core.recipe.config import Recipe
from tailrace.models.adapter import Mixers
from tailrace.models.decoder import Decoder, Trial
from tailrace.models.devices import to_device
from tailrace.models.packed.attention import Attention
from tailrace.training.packing import Ints, Pack, Sequence, pack
from tailrace.training.parallel.context import ALONE, Context
from tailrace.training.parallel.mesh import Mesh
from tailrace.training.recurrence import TreeRecurrence

MakeAttention = Callable[[Pack, torch.device], Attention]


def scores(
    decoder: Decoder,
    attention: MakeAttention,
    mesh: Mesh,
    recipe: Recipe,
    packed: Pack,
    with_entropy: bool = False,
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies (zeros unless asked for), each `[trained tokens]`.

    It computes logits in chunks, once per packed token however many sequences share it.
    Ranks that share the pack each compute their own tokens' logits, and all return the whole.
    """
    device, context = mesh.device, mesh.context
    temperature, most = recipe.rollout.temperature, recipe.train.logit_chunk_tokens

    def chunk_scores(chunk: Tensor, picks: Tensor) -> Tensor:
        rows, targets = picks
        logits = head(chunk)
        if temperature != 1:
            logits = logits / temperature
        everything = logits.log_softmax(-1)
        logprobs = everything[rows, targets]
        if not with_entropy:
            return torch.stack([logprobs, torch.zeros_like(logprobs)], 1)
        return torch.stack([logprobs, -(everything.exp() * everything).sum(-1)[rows]], 1)

    order = np.argsort(packed.sources, kind="stable")
    places, sources = context.among(packed.sources[order], len(packed.tokens))
    order = order[places]
    sources, rows = np.unique(sources, return_inverse=True)
    rows = rows[: len(order)]
    # The short chunk comes first, since all but the last are computed twice.
    starts = [0, *range(len(sources) % most or most, len(sources), most)]
    sizes = np.diff([*starts, len(sources)]).tolist()
    outputs, head = _outputs_at(decoder, attention, context, packed, sources)
    chunks = outputs.split(sizes)
    results = []
    for start, chunk in zip(starts, chunks, strict=True):
        inside = (start <= rows) & (rows < start + len(chunk))
        picks = np.stack([rows[inside] - start, packed.targets[order][inside]])
        arguments = chunk, to_device(picks, device)
        if start == starts[-1]:
            # The backward pass starts with the last chunk, so that one's logits can stay.
            results.append(chunk_scores(*arguments))
        else:
            results.append(checkpoint(chunk_scores, *arguments, use_reentrant=False))
    both = context.join(torch.cat(results), order, len(packed.sources))
    return both[:, 0].clone(), both[:, 1].clone()  # FSDP hooks its outputs, and warns of views.


def _outputs_at(
    decoder: Decoder, attention: MakeAttention, context: Context, packed: Pack, sources: Ints
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The outputs of these tokens of the rank's stretch, and a function from some to fp32 logits.

    On the general path the pack must be a single sequence.
    """
    device = decoder.device
    if decoder.is_packed:
        inputs = decoder.inputs(packed.tokens, packed.positions, packed.stretches)
        inputs, attend = context.split(inputs, attention(packed, device))
        hidden = decoder.hidden(inputs, Mixers(attend, TreeRecurrence(packed, device)))
        return hidden[to_device(sources, device)], decoder.logits
    (sequence,), from_end = packed.sequences, sources - len(packed.tokens)
    ids = to_device(packed.tokens[None], device)
    logits = decoder.call(ids, sequence.seen_images, -int(from_end.min())).logits[0]
    return logits[to_device(from_end, device)], Tensor.float


def packed_logits(
    decoder: Decoder, attention: MakeAttention, trials: Many[Trial], context: Context = ALONE
) -> Tensor:
    """A `LastLogits`. A token follows each sequence, so that a model which looks ahead differs."""
    sequences = [
        Sequence(np.array([*ids, ids[0], 0]), np.arange(2) + len(ids), {}, images)
        for ids, images in trials
    ]
    found: dict[Sequence, Tensor] = {}
    for packed in pack(sequences, 1 << 30 if decoder.is_packed else 0):
        places, sources = context.among(packed.sources[::2], len(packed.tokens))
        outputs, head = _outputs_at(decoder, attention, context, packed, sources)
        logits = context.join(head(outputs), places, len(packed.sequences))
        found |= dict(zip(packed.sequences, logits, strict=True))
    return torch.stack([found[each] for each in sequences])
