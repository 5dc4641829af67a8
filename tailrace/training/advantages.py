"""Advantages: how much better than its group each episode did."""

from collections.abc import Sequence
from statistics import mean, stdev


def grpo(rewards: Sequence[float | None]) -> list[float | None]:
    """`(R - mean) / (sample deviation + 1e-6)` over the episodes that have a reward.

    Equal rewards, or a single one, give exactly 0.
    """
    known = [float(reward) for reward in rewards if reward is not None]
    if len(set(known)) <= 1:
        return [None if reward is None else 0.0 for reward in rewards]
    centre, spread = mean(known), stdev(known) + 1e-6
    return [None if reward is None else (float(reward) - centre) / spread for reward in rewards]
