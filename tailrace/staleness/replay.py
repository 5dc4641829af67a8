"""Training groups again, for as long as every token is within the bound."""

import math
import random
from statistics import fmean

from tailrace.core import usercode
from tailrace.core.plan import derive_seed
from tailrace.core.recipe.config import Recipe
from tailrace.core.records import Group


def priority(rewards: list[float], age: int) -> float:
    """A group's replay weight: the mean distance of its rewards from their mean."""
    centre = fmean(rewards)
    return fmean(abs(each - centre) for each in rewards) if len(set(rewards)) > 1 else 0.0


class Replay:
    """The replay buffer: trained groups that are still within the staleness bound."""

    def __init__(self, recipe: Recipe, groups: list[Group]) -> None:
        self.groups = groups
        self._bound, self._seed = recipe.staleness.bound, recipe.run.seed
        self._per_step = recipe.replay.ratio * recipe.train.groups_per_step
        choices = {"uniform": lambda *_: 1.0, "priority": priority}
        self._weight = usercode.part("replay.choice", recipe.replay.choice, choices)

    def add(self, groups: list[Group], version: int) -> None:
        """Adds the groups of the step that made `version`, and evicts those now too old."""
        if self._per_step:
            self.groups = [g for g in self.groups + groups if version - _oldest(g) <= self._bound]

    def draw(self, version: int) -> list[Group]:
        """The replays for the step from `version`, drawn by weight. The buffer is unchanged."""
        count = math.floor(self._per_step * (version + 1)) - math.floor(self._per_step * version)
        rng, keyed = random.Random(derive_seed(self._seed, "replay", version)), []
        for group in self.groups:
            rewards = [each.reward for each in group.episodes if each.reward is not None]
            age = version - _oldest(group)
            weight = usercode.number("replay.choice", self._weight(rewards, age))
            if weight > 0:
                keyed.append((rng.expovariate(weight), group.id, group))
        return [group for *_, group in sorted(keyed)[:count]]


def _oldest(group: Group) -> int:
    return min(version for _, version, _ in group.sampled())
