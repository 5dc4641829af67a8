"""What a sample scores when its reward has failed."""

from collections.abc import Iterable

from msgspec.structs import replace

from tailrace.core.records import Group, Outcome


def lowest_reward(outcomes: Iterable[Outcome | None]) -> float:
    """The lowest of these rewards, and 0 at most."""
    rewards = (each.score.reward for each in outcomes if each)
    return min([0.0, *(each for each in rewards if each is not None)])


def with_reward(outcome: Outcome, reward: float) -> Outcome:
    """Gives a failed outcome that reward. It stays marked as a failure."""
    if outcome.score.reward is not None:
        return outcome
    return replace(outcome, score=replace(outcome.score, reward=reward))


def score_failures(group: Group) -> None:
    """Makes sure that no answer gains by breaking the reward.

    An episode that failed before the policy made a token has nothing to train, and stays out.
    """
    lowest = lowest_reward(each.outcome for each in group.episodes)
    for episode in group.episodes:
        if episode.outcome and episode.outcome.score.failure and episode.length:
            episode.outcome = with_reward(episode.outcome, lowest)
