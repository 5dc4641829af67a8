"""What a loss, a correction or a mask is given. This is public."""

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0


@dataclass(frozen=True, slots=True)
class Tokens:
    """The trained tokens of one micro-batch, sequence after sequence. Each tensor is `[tokens]`."""

    logprobs: Tensor
    """Under the present weights. Only these have a gradient."""
    sampled: Tensor
    """Log-probabilities as the engine reported them."""
    proximal: Tensor
    """Under the weights that the step began with."""
    old: Tensor
    """What the ratio is taken against: `sampled` or `proximal`."""
    advantages: Tensor
    entropies: Tensor
    sequence: Tensor
    """The number of each token's sequence, from 0."""
    noise: Tensor
    """Uniform in [0, 1), from the run's seed."""
    mean_advantage: float = 0.0
    mean_sampled: float = 0.0
    """These two are over all tokens of the update, for the losses that wait for it whole."""

    @property
    def ratio(self) -> Tensor:
        return bounded_exp(self.logprobs - self.old)

    @property
    def drift(self) -> Tensor:
        """The logarithm of the importance weight for staleness."""
        return self.proximal - self.sampled

    def sequence_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean over its sequence."""
        return self.sequence_sum(values) / self.sequence_sum(torch.ones_like(values))

    def sequence_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum over its sequence."""
        # A place for each token is more than enough, and counting the sequences would stall a GPU.
        return torch.zeros_like(values).index_add(0, self.sequence, values)[self.sequence]


def bounded_exp(values: Tensor) -> Tensor:
    return values.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
