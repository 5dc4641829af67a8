"""Which of a scored group's samples are trained.

In order: `score_failures` gives a reward to samples whose reward function failed, `rejection` may
drop the whole group, and `Subset` keeps some of its samples. `Streaks` counts consecutive drops,
so that a run in which nothing can be trained is ended.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from tailrace.core import usercode
from tailrace.core.errors import shorten
from tailrace.core.recipe.methods import AlgorithmConfig, SamplingConfig
from tailrace.core.records import Group, Outcome, Rejection

_TOOL_FAULTS = ("bad_tool_call", "tool_error", "tool_timeout")


def lowest_reward(outcomes: Iterable[Outcome | None]) -> float:
    """The lowest of these rewards, and 0 at most."""
    rewards = (each.score.reward for each in outcomes if each)
    return min([0.0, *(each for each in rewards if each is not None)])


def with_reward(outcome: Outcome, reward: float) -> Outcome:
    """Fills in the reward of a failed outcome, which stays marked as a failure."""
    if outcome.score.reward is not None:
        return outcome
    return replace(outcome, score=replace(outcome.score, reward=reward))


def score_failures(group: Group) -> None:
    """Gives failed samples the group's lowest reward, so that breaking the reward never pays.

    An episode that failed before the policy made a token has nothing to train, and stays out.
    """
    lowest = lowest_reward(each.outcome for each in group.episodes)
    for episode in group.episodes:
        if episode.outcome and episode.outcome.score.failure and episode.length:
            episode.outcome = with_reward(episode.outcome, lowest)


def rejection(group: Group, algorithm: AlgorithmConfig) -> Rejection | None:
    """Why the group should not be trained, if so. A custom filter has already run at the worker."""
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


def resample_on_correct(samples: list[dict[str, Any]], keep: int) -> list[int]:
    """Picks the cleanest successes and the first failures, in proportion, and one each at least."""
    successes = [n for n, each in enumerate(samples) if each["passed"]]
    failures = [n for n, each in enumerate(samples) if not each["passed"]]
    share = round(keep * len(successes) / len(samples))
    count = min(max(share, bool(successes)), keep - bool(failures))
    successes.sort(key=lambda n: _penalty(samples[n]))
    return successes[:count] + failures[: keep - count]


def _penalty(sample: dict[str, Any]) -> float:
    events = sample["events"]
    faults = sum(events.get(each, 0) for each in _TOOL_FAULTS)
    calls = max(faults, events.get("tool_call", 0))
    custom = sample.get("penalty")
    return (faults / calls if calls else 0.5) + (custom if isinstance(custom, float) else 0.0)


class Subset:
    """Chooses the `sampling.keep` samples of a group that are trained."""

    def __init__(self, config: SamplingConfig) -> None:
        known = {"resample_on_correct": resample_on_correct}
        self._config, self._choose = config, usercode.part("sampling.subset", config.subset, known)

    def choose(self, group: Group) -> None:
        """Marks the samples that are not chosen as spare."""
        if not (keep := self._config.keep):
            return
        scored = [(e, e.outcome) for e in group.episodes if e.outcome and e.reward is not None]
        if len(scored) <= keep:
            return
        result = self._choose([self._fields(outcome, e.length) for e, outcome in scored], keep)
        kept = set(usercode.numbers("sampling.subset", result, keep))
        if len(kept & set(range(len(scored)))) != keep:
            raise usercode.misshapen("sampling.subset", result, f"{keep} different indices")
        for number, (episode, _) in enumerate(scored):
            episode.use = "train" if number in kept else "spare"

    def _fields(self, outcome: Outcome, length: int) -> dict[str, Any]:
        score = outcome.score
        passed = score.reward is not None and score.reward >= self._config.pass_reward
        passed &= not score.failure
        return score.fields() | {"passed": passed, "length": length, "events": outcome.events}


class Streak(NamedTuple):
    """Groups with consecutive ids that were all dropped, and the cause for the first."""

    first: int
    last: int
    cause: str

    @property
    def length(self) -> int:
        return self.last - self.first + 1


class Streaks:
    """Finds runs of dropped groups that are consecutive in the order of admission.

    The order in which they end would mislead, since easy prompts end first and together.
    """

    def __init__(self) -> None:
        self._by_end: dict[int, Streak] = {}

    def add(self, group: int, cause: str) -> Streak:
        """Returns the streak that the group is now part of."""
        single = Streak(group, group, cause)
        before, after = self._by_end.pop(group - 1, single), self._by_end.pop(group + 1, single)
        joined = Streak(before.first, after.last, before.cause)
        self._by_end[joined.first] = self._by_end[joined.last] = joined
        return joined

    def forget(self, oldest: int) -> None:
        """Drops the streaks that cannot grow, given that all groups before `oldest` have ended."""
        self._by_end = {end: each for end, each in self._by_end.items() if each.last + 1 >= oldest}
