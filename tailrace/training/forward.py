"""The trainer's forward pass over a micro-batch: on the fast path, or on the general one."""

from collections.abc import Callable
from collections.abc import Sequence as Many
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tailrace.core.columns import BLOCK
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
_NEVER = -1e9
"""A logit without probability. It is finite, so that its term of the entropy is zero."""


class Scores(NamedTuple):
    """Each is `[trained tokens]`, and zeros unless it is asked for."""

    logprobs: Tensor
    entropies: Tensor
    values: Tensor
    """The outputs of a value head. Only these are computed for the tokens of earlier windows."""
    moments: Tensor | None = None
    """Not for each token: what that head has measured of this rank's states."""


def scores(
    decoder: Decoder,
    attention: MakeAttention,
    mesh: Mesh,
    recipe: Recipe,
    packed: Pack,
    with_entropy: bool = False,
    value_head: nn.Module | None = None,
    with_logprobs: bool = True,
) -> Scores:
    """One pass of a model over a pack.

    It computes logits in chunks, once per packed token however many sequences share it.
    Ranks that share the pack each compute their own tokens' logits, and all return the whole.
    Tokens that were drawn under top-k or top-p are normalised over the sets that were kept.
    """
    device, context = mesh.device, mesh.context
    temperature, most = recipe.rollout.temperature, recipe.train.logit_chunk_tokens
    sets = None if packed.sequences[0].kept is None else _Sets(packed)

    def chunk_scores(chunk: Tensor, picks: Tensor, tokens: Ints) -> Tensor:
        rows, targets = picks
        logits = head(chunk)
        if temperature != 1:
            logits = logits / temperature
        if sets:
            return sets.scores(logits, rows, targets, tokens, with_entropy)
        if not with_entropy:
            logprobs = picked_logprobs(logits, rows, targets)
            return torch.stack([logprobs, torch.zeros_like(logprobs)], 1)
        everything = logits.log_softmax(-1)
        logprobs = everything[rows, targets]
        return torch.stack([logprobs, -(everything.exp() * everything).sum(-1)[rows]], 1)

    order = np.argsort(packed.sources, kind="stable")
    places, sources = context.among(packed.sources[order], len(packed.tokens))
    order = order[places]
    sources, rows = np.unique(sources, return_inverse=True)
    rows, count = rows[: len(order)], len(packed.sources)
    outputs, head, states = _outputs_at(
        decoder, attention, context, packed, sources, value_head is not None
    )
    zeros = values = torch.zeros(count, device=device)
    moments = None
    if value_head:
        values, moments = value_head(states, to_device(rows, device))
        values = context.join(values, order, count)
    if not with_logprobs:
        return Scores(zeros, zeros, values, moments)
    if not (wanted := packed.is_untrained[order]).all():
        # One row stays in any case, for the ranks that wait for the output layer's gradient.
        order, needed = order[wanted], np.union1d(rows[wanted], [0])
        rows, outputs = np.searchsorted(needed, rows[wanted]), outputs[to_device(needed, device)]
    # The backward pass starts with the last chunks, so their logits can stay. The others are
    # computed twice, and so the short one comes first.
    starts = [0, *range(len(outputs) % most or most, len(outputs), most)]
    staying = starts[-1 if with_entropy or sets else -2 :]
    sizes = np.diff([*starts, len(outputs)]).tolist()
    chunks = outputs.split(sizes)
    results = []
    for start, chunk in zip(starts, chunks, strict=True):
        inside = (start <= rows) & (rows < start + len(chunk))
        picks = np.stack([rows[inside] - start, packed.targets[order][inside]])
        arguments = chunk, to_device(picks, device), order[inside]
        if start in staying:
            results.append(chunk_scores(*arguments))
        else:
            results.append(checkpoint(chunk_scores, *arguments, use_reentrant=False))
    both = context.join(torch.cat(results), order, count)
    # FSDP hooks its outputs, and warns of views.
    return Scores(both[:, 0].clone(), both[:, 1].clone(), values, moments)


def picked_logprobs(logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    """`logits.log_softmax(-1)[rows, targets]`, whose backward pass needs no further memory."""
    function: Any = _PickedLogprobs
    logprobs: Tensor = function.apply(logits, rows, targets)
    return logprobs


class _PickedLogprobs(torch.autograd.Function):
    """It turns the log-probabilities that it has kept into their gradient, in place."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        everything = logits.log_softmax(-1)
        ctx.save_for_backward(everything, rows, targets)
        return everything[rows, targets]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        everything, rows, targets = ctx.saved_tensors
        of_rows = gradient.new_zeros(len(everything)).index_put_((rows,), gradient, accumulate=True)
        of_logits = everything.exp_().mul_(-of_rows[:, None])
        return of_logits.index_put_((rows, targets), gradient, accumulate=True), None, None


class _Sets:
    """The kept sets of a pack's trained tokens. Only one chunk's are on the device at a time."""

    def __init__(self, packed: Pack) -> None:
        self._words = np.concatenate([e.kept for e in packed.sequences if e.kept is not None])
        self._starts = np.flatnonzero(self._words < 0)
        self._sizes = np.diff(self._starts, append=len(self._words))
        assert len(self._starts) == len(packed.targets)

    def scores(
        self, logits: Tensor, rows: Tensor, targets: Tensor, tokens: Ints, with_entropy: bool
    ) -> Tensor:
        """`[tokens, 2]`: the log-probability and the entropy of these tokens, each within its set.

        Tokens that share a row of logits may have different sets. It reads only their blocks.
        """
        device, sizes = logits.device, self._sizes[tokens]
        owners = np.repeat(np.arange(len(tokens)), sizes)
        shifts = self._starts[tokens] - (np.cumsum(sizes) - sizes)
        words = self._words[np.arange(len(owners)) + shifts[owners]]
        if padding := -logits.shape[1] % BLOCK:
            logits = nn.functional.pad(logits, (0, padding))
        blocks, width = words >> 16 & 0x7FFF, logits.shape[1] // BLOCK
        owner, block, word = to_device(np.stack([owners, blocks, words], dtype=np.int32), device)
        bits = 1 << torch.arange(BLOCK, device=device, dtype=torch.int32)
        is_cut = word[:, None] & bits == 0
        owner = owner.long()
        kept = logits.reshape(-1, BLOCK).index_select(0, rows[owner] * width + block)
        kept.masked_fill_(is_cut, _NEVER)  # In place, as below: large sets are as big as `logits`.
        zeros = logits.new_zeros(len(tokens))
        top = zeros.scatter_reduce(0, owner, kept.detach().amax(1), "amax", include_self=False)
        kept -= top[owner, None]
        weights = kept.exp() if with_entropy else kept.exp_()
        total = zeros.index_add(0, owner, weights.sum(1))
        logprobs = logits[rows, targets] - top - total.log()
        if not with_entropy:
            return torch.stack([logprobs, zeros], 1)
        mean = zeros.index_add(0, owner, (weights * kept).sum(1)) / total
        return torch.stack([logprobs, total.log() - mean], 1)


def _outputs_at(
    decoder: Decoder,
    attention: MakeAttention,
    context: Context,
    packed: Pack,
    sources: Ints,
    with_states: bool = False,
) -> tuple[Tensor, Callable[[Tensor], Tensor], Tensor | None]:
    """The outputs of these tokens of the rank's stretch, a function from some to fp32 logits, and
    if asked the states that the output layer reads.

    On the general path the pack must be a single sequence.
    """
    device = decoder.device
    if decoder.is_packed:
        inputs = decoder.inputs(packed.tokens, packed.positions, packed.stretches)
        inputs, attend = context.split(inputs, attention(packed, device))
        hidden = decoder.hidden(inputs, Mixers(attend, TreeRecurrence(packed, device)))
        hidden = hidden[to_device(sources, device)]
        return hidden, decoder.logits, hidden
    (sequence,), from_end = packed.sequences, sources - len(packed.tokens)
    ids = to_device(packed.tokens[None], device)
    rows, read = to_device(from_end, device), list[Tensor]()
    with ExitStack() as stack:
        if with_states:
            layer = decoder.model.get_output_embeddings()
            stack.enter_context(layer.register_forward_pre_hook(lambda _, x: read.append(x[0])))
        logits = decoder.call(ids, sequence.seen_images, -int(from_end.min())).logits[0]
    if with_states and not read:
        raise decoder.adapter.refusal("it never calls its output layer, whose input a critic reads")
    return logits[rows], Tensor.float, read[-1].flatten(0, -2)[rows] if read else None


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
        outputs, head, _ = _outputs_at(decoder, attention, context, packed, sources)
        logits = context.join(head(outputs), places, len(packed.sequences))
        found |= dict(zip(packed.sequences, logits, strict=True))
    return torch.stack([found[each] for each in sequences])
