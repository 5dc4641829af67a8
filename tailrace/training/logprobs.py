"""The log-probabilities of a pack's trained tokens, with logits in chunks."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tailrace.models.decoder import Decoder
from tailrace.training.attention import TreeAttention
from tailrace.training.packing import Pack


def pack_hidden(decoder: Decoder, pack: Pack) -> Tensor:
    """`[packed tokens, width]`."""
    tokens, positions = torch.tensor(np.stack([pack.tokens, pack.positions]), device=decoder.device)
    return decoder.hidden(tokens, positions, TreeAttention(pack, decoder.device))


@dataclass(frozen=True, slots=True)
class Scorer:
    decoder: Decoder
    temperature: float
    chunk_tokens: int
    with_entropy: bool

    def __call__(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """Log-probabilities and entropies (zeros unless asked for), each `[trained tokens]`.

        Logits are computed once for a packed token, however many sequences continue from it.
        """
        device = self.decoder.device
        order = np.argsort(pack.sources, kind="stable")
        sources, rows = np.unique(pack.sources[order], return_inverse=True)
        hidden = pack_hidden(self.decoder, pack)[torch.tensor(sources, device=device)]
        chunks = hidden.split(self.chunk_tokens)
        results = []
        for number, chunk in enumerate(chunks):
            inside = rows // self.chunk_tokens == number
            picks = np.stack([rows[inside] % self.chunk_tokens, pack.targets[order][inside]])
            arguments = chunk, torch.tensor(picks, device=device)
            if number == len(chunks) - 1:
                # The backward pass starts with the last chunk, so that one's logits can stay.
                results.append(self._score_chunk(*arguments))
            else:
                results.append(checkpoint(self._score_chunk, *arguments, use_reentrant=False))
        both = torch.cat(results, dim=1)[:, torch.tensor(np.argsort(order), device=device)]
        return both[0], both[1]

    def _score_chunk(self, hidden: Tensor, picks: Tensor) -> Tensor:
        rows, targets = picks
        logits = self.decoder.logits(hidden)
        if self.temperature != 1:
            logits = logits / self.temperature
        everything = logits.log_softmax(-1)
        logprobs = everything[rows, targets]
        if not self.with_entropy:
            return torch.stack([logprobs, torch.zeros_like(logprobs)])
        return torch.stack([logprobs, -(everything.exp() * everything).sum(-1)[rows]])
