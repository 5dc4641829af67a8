"""Replacing a model's attention, and the plain-torch attention that the replacements share."""

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

ATTENTION_NAME = "tailrace"
MAX_SCORES = 1 << 25
"""Without a fused kernel, about this many attention scores exist at a time."""
_HARMLESS_ARGUMENTS = ("position_ids", "cache_position")


class Scoring(NamedTuple):
    """How a layer turns queries and keys into attention weights."""

    scale: float
    window: int = 0
    """A token sees itself and at most `window - 1` tokens before it; 0 is no limit."""
    cap: float = 0.0
    """A score `s` becomes `cap * tanh(s / cap)`; 0 is no cap."""
    sinks: Tensor | None = None
    """For each query head, a score that takes part in the softmax but has no value."""

    @property
    def is_plain(self) -> bool:
        return not self.cap and self.sinks is None


class Attention(Protocol):
    """Replaces a model's attention. The trainer and the engine each supply their own."""

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        """Takes `[1, heads, tokens, size]` each and returns `[1, tokens, heads, size]`."""


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tailrace_attention: Attention | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Passes a layer's attention call on to the `Attention` that the model was called with."""
    if tailrace_attention is None:
        raise NotImplementedError("it passes no keywords on to its attention")
    if attention_mask is not None:
        raise NotImplementedError("it makes an attention mask of its own")
    for name, given in others.items():
        if isinstance(given, Tensor) and name not in _HARMLESS_ARGUMENTS:
            raise NotImplementedError(f"its attention takes {name}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale, sliding_window or 0, softcap or 0.0, s_aux)
    return tailrace_attention(id(module), query, key, value, scoring), None


AttentionInterface.register(ATTENTION_NAME, _attend)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf)


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring
) -> Tensor:
    """Attends with an additive mask: `[heads, tokens, size]` in, `[tokens, heads, size]` out."""
    # The fused CUDA kernel takes a mask only with equal numbers of heads. So the key heads form
    # the batch, each expanded, without a copy, over the query heads that share it.
    grouped = query.unflatten(0, (key.shape[0], -1))
    key, value = (each[:, None].expand(-1, grouped.shape[1], -1, -1) for each in (key, value))
    if scoring.is_plain:
        fused = nn.functional.scaled_dot_product_attention
        output = fused(grouped, key, value, mask, scale=scoring.scale)
    else:
        rows = max(1, MAX_SCORES // (len(query) * mask.shape[-1]))
        heads = (*grouped.shape[:2], 1, 1)
        parts = [
            checkpoint(_unfused, part, key, value, own, scoring, heads, use_reentrant=False)
            if part.requires_grad
            else _unfused(part, key, value, own, scoring, heads)
            for part, own in zip(grouped.split(rows, 2), mask.split(rows), strict=True)
        ]
        output = torch.cat(parts, 2)
    return output.permute(2, 0, 1, 3).flatten(1, 2)


def decoding_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scoring: Scoring
) -> Tensor:
    """Attends one token of each row, `[rows, heads, size]`, over `[rows, heads, length, size]`.

    The additive mask is `[rows, length]`.
    """
    # The query heads that share a key head go in as one short sequence, so keys are read once.
    grouped, mask = query.unflatten(1, (keys.shape[1], -1)), mask[:, None, None]
    if scoring.is_plain:
        fused = nn.functional.scaled_dot_product_attention
        return fused(grouped, keys, values, mask, scale=scoring.scale).flatten(1, 2)
    return _unfused(grouped, keys, values, mask, scoring, (*grouped.shape[1:3], 1)).flatten(1, 2)


def _unfused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring, heads: Any
) -> Tensor:
    """Attention with a cap or sinks. `heads` is the shape in which the sinks meet the scores."""
    scores = (query @ key.mT).float() * scoring.scale
    if scoring.cap:
        scores = torch.tanh(scores / scoring.cap) * scoring.cap
    scores = scores + mask
    total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        total = torch.logaddexp(total, scoring.sinks.float().view(heads))
    return (scores - total).exp().to(value.dtype) @ value
