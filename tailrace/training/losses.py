"""Losses, as pure functions of per-token values."""

from torch import Tensor

from tailrace.core.config import AlgorithmConfig

_MAX_LOG_RATIO = 20.0


def ppo(
    logprobs: Tensor, sampled_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether a clip took its gradient away. All are `[tokens]`.

    The ratio is taken against the version that sampled the token. So it is the importance weight
    that corrects for staleness, and the clip stops pushing a token that the steps since then
    have already moved far enough.
    """
    ratio = (logprobs - sampled_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    gaining = ratio.clamp(max=1 + config.clip_high)
    losing = ratio.clamp(min=1 - config.clip_low, max=config.dual_clip or None)
    bounded = gaining.where(advantages > 0, losing)
    return -advantages * bounded, (bounded != ratio) & (advantages != 0)
