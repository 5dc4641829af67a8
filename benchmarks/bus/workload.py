"""What every side carries, how it is checked, and how it is timed."""

import random
import time
from typing import NamedTuple

GROUP_SIZE, GROUPS_PER_STEP = 8, 32
STEP_SIZE = GROUP_SIZE * GROUPS_PER_STEP
WARM_UP_STEPS = 3
_DISTINCT = 61
"""A prime, so that a trajectory in another's place, group or step has other contents."""


class Answer(NamedTuple):
    """The arrays have 4 bytes a token."""

    ids: bytes
    logprobs: bytes
    reward: float


class Answers:
    """Trajectories by number, the same in every process."""

    def __init__(self, tokens):
        rng = random.Random(0)
        self._answers = [
            Answer(rng.randbytes(4 * tokens), rng.randbytes(4 * tokens), float(n))
            for n in range(_DISTINCT)
        ]

    def __getitem__(self, number):
        return self._answers[number % _DISTINCT]

    def check(self, number, ids, logprobs, reward):
        """Compares every byte."""
        if (ids, logprobs, reward) != self[number]:
            raise ValueError(f"trajectory {number} arrived damaged")


def rate_of(take_step, seconds):
    """Trajectories a second, over whole steps. `take_step` is given the step's number."""
    for step in range(WARM_UP_STEPS):
        take_step(step)
    began, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        take_step(WARM_UP_STEPS + steps)
        steps += 1
    return steps * STEP_SIZE / elapsed
