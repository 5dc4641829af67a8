"""The log-probabilities of a pack's trained tokens, with logits in chunks."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tailrace.models.decoder import Decoder
from tailrace.models.devices import to_device
from tailrace.training.packing import Pack


def pack_logprobs(
    decoder: Decoder,
    hidden: Tensor,
    pack: Pack,
    temperature: float,
    chunk_tokens: int,
    with_entropy: bool,
) -> tuple[Tensor, Tensor]:
    """From `[packed tokens, width]` to log-probabilities and entropies, each `[trained tokens]`.

    Logits are computed once for a packed token, however many sequences continue from it.
    """

    def score(chunk: Tensor, picks: Tensor) -> Tensor:
        rows, targets = picks
        logits = decoder.logits(chunk)
        if temperature != 1:
            logits = logits / temperature
        everything = logits.log_softmax(-1)
        logprobs = everything[rows, targets]
        if not with_entropy:
            return torch.stack([logprobs, torch.zeros_like(logprobs)])
        return torch.stack([logprobs, -(everything.exp() * everything).sum(-1)[rows]])

    device = decoder.device
    order = np.argsort(pack.sources, kind="stable")
    sources, rows = np.unique(pack.sources[order], return_inverse=True)
    # The short chunk comes first, since all but the last are computed twice.
    starts = [0, *range(len(sources) % chunk_tokens or chunk_tokens, len(sources), chunk_tokens)]
    sizes = np.diff([*starts, len(sources)]).tolist()
    chunks = hidden[to_device(sources, device)].split(sizes)
    results = []
    for start, chunk in zip(starts, chunks, strict=True):
        inside = (start <= rows) & (rows < start + len(chunk))
        picks = np.stack([rows[inside] - start, pack.targets[order][inside]])
        arguments = chunk, to_device(picks, device)
        if start == starts[-1]:
            # The backward pass starts with the last chunk, so that one's logits can stay.
            results.append(score(*arguments))
        else:
            results.append(checkpoint(score, *arguments, use_reentrant=False))
    both = torch.cat(results, dim=1)[:, to_device(np.argsort(order), device)]
    return both[0].clone(), both[1].clone()  # FSDP hooks its outputs, and warns of views.
