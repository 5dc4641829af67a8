"""A modelled engine with continuous batching. Its only events are the ends of sequences.

It counts decode steps, in fractions. A sequence ends at a known count, and between two events the
count rises at the rate that the number of running sequences gives.
"""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field

from tailrace.cluster.simulator.scenario import Scenario


@dataclass(slots=True)
class Rollout:
    """A group's progress."""

    group: int
    missing: list[float]
    """The tokens that each unfinished sequence lacked when the group was last off an engine."""
    tokens: dict[int, float] = field(default_factory=dict)
    """By version."""
    unfinished: int = 0


class Engine:
    def __init__(self, scenario: Scenario) -> None:
        self.version = 0
        self.busy_s = 0.0
        self.next_end = math.inf
        self._base_s, self._each_s = scenario.decode_ms / 1000, scenario.sequence_ms / 1000
        self._max_sequences = scenario.max_sequences
        self._rollouts: dict[int, Rollout] = {}
        self._running: list[tuple[float, float, int]] = []
        """A heap: the count at which a sequence ends, that at which it began, and its group."""
        self._queue: deque[tuple[float, int]] = deque()
        self._count = self._switched_at_count = 0.0
        self._counted_until = 0.0

    def start(self, rollout: Rollout, now: float) -> None:
        self._advance(now)
        self._rollouts[rollout.group], rollout.unfinished = rollout, len(rollout.missing)
        self._queue += ((tokens, rollout.group) for tokens in rollout.missing)
        self._refill()

    def end_sequence(self) -> Rollout | None:
        """Goes on to `next_end`. Returns the sequence's group if that is now whole."""
        self.busy_s += self.next_end - self._counted_until
        self._counted_until = self.next_end
        self._count, began, group = heapq.heappop(self._running)
        rollout = self._rollouts[group]
        self._credit(rollout, began)
        rollout.unfinished -= 1
        self._refill()
        return None if rollout.unfinished else self._rollouts.pop(group)

    def recall(self, group: int, now: float) -> None:
        """The group keeps its tokens, and may start again anywhere."""
        self._advance(now)
        rollout = self._rollouts.pop(group)
        rollout.missing = [tokens for tokens, whose in self._queue if whose == group]
        for end, began, whose in self._running:
            if whose == group:
                self._credit(rollout, began)
                rollout.missing.append(end - self._count)
        self._queue = deque(each for each in self._queue if each[1] != group)
        self._running = sorted(each for each in self._running if each[2] != group)
        self._refill()

    def switch(self, version: int, now: float, resume_at: float) -> None:
        """Stops decoding now, and goes on later with this version."""
        self._advance(now)
        for _, began, group in self._running:
            self._credit(self._rollouts[group], began)
        self.version, self._switched_at_count, self._counted_until = version, self._count, resume_at
        self._refill()

    def _advance(self, now: float) -> None:
        if (seconds := now - self._counted_until) > 0:
            self._counted_until = now
            if running := self._running:
                steps = seconds / (self._base_s + self._each_s * len(running))
                self._count = min(self._count + steps, running[0][0])
                self.busy_s += seconds

    def _credit(self, rollout: Rollout, began: float) -> None:
        if (tokens := self._count - max(began, self._switched_at_count)) > 0:
            rollout.tokens[self.version] = rollout.tokens.get(self.version, 0.0) + tokens

    def _refill(self) -> None:
        running, count = self._running, self._count
        while self._queue and len(running) < self._max_sequences:
            tokens, group = self._queue.popleft()
            heapq.heappush(running, (count + tokens, count, group))
        step_s = self._base_s + self._each_s * len(running)
        self.next_end = (
            self._counted_until + (running[0][0] - count) * step_s if running else math.inf
        )
