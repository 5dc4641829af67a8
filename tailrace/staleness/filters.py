"""Why a scored group should not be trained."""

from tailrace.core.errors import shorten
from tailrace.core.methods import AlgorithmConfig
from tailrace.core.records import Group, Rejection


def rejection(group: Group, algorithm: AlgorithmConfig) -> Rejection | None:
    """A user's own filter has run at the worker."""
    scores, baselines = (
        [each.outcome.score for each in group.episodes if each.outcome and each.use == use]
        for use in ("train", "baseline")
    )
    if not scores:
        return Rejection("unused", "no episode called the policy")
    for needed in (scores, baselines):
        if needed and all(score.reward is None for score in needed):
            return Rejection("reward_failed", needed[0].detail)
    if algorithm.filter != "equal_rewards":
        return None
    name = algorithm.filter_on or "reward"
    fields = [each.fields() for each in scores + baselines if each.reward is not None]
    if len(values := {each[name] for each in fields if name in each}) > 1:
        return None
    if not values:
        has = shorten(", ".join(fields[0]), 200)
        return Rejection("filtered", f"algorithm.filter_on: no sample has {name}; there are {has}")
    value = values.pop()
    shown = f"{value:g}" if isinstance(value, float) else shorten(repr(value), 60)
    return Rejection("filtered", f"algorithm.filter: every {name} of the group was {shown}")
