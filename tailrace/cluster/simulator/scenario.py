"""What is simulated: what work costs, how long answers are, and the shape of a run."""

import math
import random
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Scenario:
    """The defaults are a rough picture of a reasoning model, not a measurement."""

    groups_per_step: int = 128
    group_size: int = 8
    steps: int = 30
    straggler: Literal["wait", "mask"] = "wait"

    median_tokens: float = 2000
    sigma: float = 0.9
    max_new_tokens: int = 16_384
    recorded: tuple[tuple[int, ...], ...] = ()
    """The lengths of a run's groups. They take the place of the log-normal distribution."""

    decode_ms: float = 8.0
    sequence_ms: float = 0.12
    """A decode step takes `decode_ms`, and this for each sequence."""
    max_sequences: int = 128
    tensor_parallel: int = 1

    train_tokens_per_s: float = 6000.0
    """Of one rank."""
    publish_s: float = 0.0
    """The trainer's time to fill the staging buffer."""
    update_s: float = 2.0
    """From then until the engines serve the version. The trainer goes on meanwhile."""
    pause_share: float = 1.0
    """The part of an update in which engines do not decode."""

    @property
    def slots(self) -> int:
        """The groups that a worker takes at once."""
        return math.ceil(2 * self.max_sequences / self.group_size)

    @property
    def sequences(self) -> int:
        return self.steps * self.groups_per_step * self.group_size


class Lengths:
    """The lengths of each group's answers, which depend only on the seed and the group's id."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self._scenario, self._random = scenario, random.Random(seed)
        self._groups: list[list[int]] = []

    def __getitem__(self, group: int) -> list[int]:
        while len(self._groups) <= group:
            cap = self._scenario.max_new_tokens
            self._groups.append([min(cap, max(1, round(each))) for each in self._draw()])
        return self._groups[group]

    def _draw(self) -> list[float]:
        scenario, size = self._scenario, self._scenario.group_size
        if not scenario.recorded:
            mu = math.log(scenario.median_tokens)
            return [self._random.lognormvariate(mu, scenario.sigma) for _ in range(size)]
        # A whole group, since the answers to one prompt are alike in length.
        known = self._random.choice(scenario.recorded)
        more = self._random.choices(known, k=max(0, size - len(known)))
        return [*self._random.sample(known, size - len(more)), *more]
