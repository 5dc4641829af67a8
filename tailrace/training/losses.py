"""Losses, as pure functions of per-token values."""

from torch import Tensor

from tailrace.core.config import AlgorithmConfig

_MAX_LOG_RATIO = 20.0
_MAX_KL = 10.0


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


def kl(logprobs: Tensor, reference: Tensor, config: AlgorithmConfig) -> Tensor:
    """Each token's estimate of the divergence from the reference policy. All are `[tokens]`."""
    gap = (logprobs - reference).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    if config.kl_estimator == "k2":
        return gap.square() / 2
    return ((-gap).expm1() + gap).clamp(max=_MAX_KL)
