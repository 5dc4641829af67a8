"""The recipe's loss, correction and masks, put together for one micro-batch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace.core import usercode
from tailrace.core.errors import FatalError
from tailrace.core.recipe.methods import AlgorithmConfig
from tailrace.training.losses import CORRECTIONS, LOSSES, MASKS, Tokens


class Terms(NamedTuple):
    """The objective's result for one micro-batch."""

    losses: Tensor
    """The loss of each token."""
    clipped: Tensor
    """The number of tokens whose gradient the loss took away."""
    masked: Tensor
    """The number that a correction or a mask left out."""


class Objective:
    """Applies the recipe's loss, correction and masks, and says what they need of the learner."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self._config = config
        self._loss = _checked("algorithm.loss", config.loss, LOSSES)
        self._factors = [
            _checked("algorithm.correction", config.correction, CORRECTIONS),
            *(_checked("algorithm.masks", each, MASKS) for each in config.masks),
        ]
        names = {config.loss, config.correction, *config.masks}
        custom = any(":" in each for each in names)
        self.needs_entropies = custom or bool(config.entropy_coef) or "high_entropy" in names
        self.needs_proximal = (
            custom or config.correction != "ratio" or bool(names & {"sequence", "m2po"})
        )
        self.needs_whole_update = config.loss in ("clip_cov", "kl_cov")
        compares = self.needs_entropies or bool(names & {"clip_cov", "kl_cov", "m2po"})
        self.ignores_zero_advantage = not (compares or config.kl_coef)
        """Whether samples with an advantage of zero can be skipped without changing the gradient.
        """

    def __call__(self, tokens: Tokens) -> Terms:
        # A copy, so that asking for its gradient sets off none of FSDP's hooks.
        tokens = replace(tokens, logprobs=tokens.logprobs.clone())
        losses = self._loss(tokens, self._config)
        if not losses.requires_grad:
            raise FatalError("algorithm.loss has no gradient; compute it from tokens.logprobs")
        with torch.no_grad():
            factors = [each(tokens, self._config).to(losses.dtype) for each in self._factors]
            factor = torch.stack(factors).prod(0)
        (slopes,) = torch.autograd.grad(losses.sum(), tokens.logprobs, retain_graph=True)
        clipped = (slopes == 0) & (tokens.advantages != 0)
        return Terms(losses * factor, clipped.sum(), (factor == 0).sum())

    def shares(self, tokens: Tokens) -> Tensor | float:
        """What each token counts for in the sum over an update."""
        if self._config.aggregate == "sequence_mean":
            return 1 / tokens.sequence_sum(torch.ones_like(tokens.sampled))
        return 1.0

    def divisor(self, lengths: list[int], limit: int) -> int:
        """What that sum is divided by, for sequences of these lengths, each at most `limit`."""
        count = sum(each > 0 for each in lengths)
        divisors = {"token_mean": sum(lengths), "constant": count * limit}
        return divisors.get(self._config.aggregate, count)


def _checked(key: str, name: str, known: dict[str, Any]) -> Callable[..., Tensor]:
    function = usercode.part(key, name, known)

    def call(tokens: Tokens, config: AlgorithmConfig) -> Tensor:
        result = function(tokens, config)
        if not isinstance(result, Tensor) or result.shape != tokens.logprobs.shape:
            shown = getattr(result, "shape", result)
            raise usercode.misshapen(key, shown, "a tensor with a value for each token")
        return result

    return call
