"""Why a scored group should not be trained."""

from dataclasses import dataclass

from tailrace.core.records import Group


@dataclass(frozen=True, slots=True)
class Rejection:
    reason: str
    detail: str


def has_equal_rewards(group: Group) -> bool:
    return len({episode.reward for episode in group.episodes} - {None}) <= 1


def rejection(group: Group, filter_name: str) -> Rejection | None:
    if all(episode.reward is None for episode in group.episodes):
        outcome = group.episodes[0].outcome
        return Rejection("reward_failed", outcome.score.detail if outcome else "")
    if filter_name == "equal_rewards" and has_equal_rewards(group):
        reward = next(episode.reward for episode in group.episodes if episode.reward is not None)
        return Rejection("filtered", f"algorithm.filter: every reward of the group was {reward:g}")
    return None
