"""Simulating a run on the real ledger, and searching for the best layout of GPUs and bound.

In a split, the trainer takes what is ready whenever it is free. After a step it waits for the
staging buffer, fills it and goes on, while the version moves to all engines at once. Under
colocation the two sides take turns instead, as in `dataflow.turns`.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from tailrace.core.errors import InputError
from tailrace.dataflow.groups import MAX_GROUPS_PER_LEASE
from tailrace.planning.placement import MAX_ENGINES
from tailrace.simulator.scenario import Lengths, Scenario
from tailrace.staleness.curriculum import Sampler
from tailrace.staleness.ledger import Ledger

MAX_RANKS = 1024
BOUNDS = (0, 1, 2, 3, 4, 6, 8, 12, 16)
FAST_ENOUGH = 0.95
"""The share of the best throughput that suffices, since a lower bound gives fresher tokens."""
_COARSENESS = 0.06


@dataclass(slots=True)
class Rollout:
    """The progress of one group's generation."""

    group: int
    missing: list[float]
    """The tokens that each unfinished sequence still needed when it was given to its engine."""
    tokens: dict[int, float] = field(default_factory=dict)
    """The tokens generated so far, by version."""
    unfinished: int = 0


class SimulatedEngine:
    """An engine with continuous batching, whose only events are the ends of sequences.

    It counts decode steps, in fractions. A sequence ends at a known count, and between two events
    the count rises at a rate that depends on the number of running sequences.
    """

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
        self._counted_until = self._prefill_s = 0.0
        self._prefill_tokens_per_s = scenario.prefill_tokens_per_s

    def start(self, rollout: Rollout, now: float) -> None:
        self._advance(now)
        self._rollouts[rollout.group], rollout.unfinished = rollout, len(rollout.missing)
        self._queue += ((tokens, rollout.group) for tokens in rollout.missing)
        self._refill()

    def end_sequence(self) -> Rollout | None:
        """Advances to `next_end`. Returns the ended sequence's group if that is now complete."""
        self.busy_s += self.next_end - self._counted_until
        self._counted_until = self.next_end
        self._count, began, group = heapq.heappop(self._running)
        rollout = self._rollouts[group]
        self._credit(rollout, began)
        rollout.unfinished -= 1
        self._refill()
        return None if rollout.unfinished else self._rollouts.pop(group)

    def recall(self, group: int, now: float) -> None:
        """Takes a group off this engine. It keeps its tokens, and may continue on any engine."""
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

    def switch(self, version: int, now: float, resume_at: float, prefill: bool = False) -> None:
        """Pauses decoding until `resume_at`, and then continues with this version.

        With `prefill`, it first computes the running sequences' keys and values again.
        """
        self._advance(now)
        unfinished_s = min(self._prefill_s, self._counted_until - now)
        tokens = sum(self._count - began for _, began, _ in self._running) if prefill else 0
        self._prefill_s = tokens / self._prefill_tokens_per_s
        self.busy_s += self._prefill_s - unfinished_s
        for _, began, group in self._running:
            self._credit(self._rollouts[group], began)
        self.version, self._switched_at_count = version, self._count
        self._counted_until = resume_at + self._prefill_s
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


@dataclass(frozen=True, slots=True)
class Layout:
    ranks: int
    engines: int
    bound: int
    colocated: bool = False


@dataclass(frozen=True, slots=True)
class Forecast:
    """The result of one simulation. `trainer_busy` and `engines_busy` are shares of the time."""

    layout: Layout
    seconds: float
    """From the first admission to the last commit."""
    tokens_per_s: float
    """Counts trained tokens, and so no masked ones."""
    worst_age: int
    mean_age: float
    masked_share: float
    trainer_busy: float
    engines_busy: float


def simulate(scenario: Scenario, layout: Layout, lengths: Lengths) -> Forecast:
    ledger = Ledger(
        Sampler(1, epochs=None, shuffle=False, seed=0),
        groups_per_step=scenario.groups_per_step,
        bound=layout.bound,
        steps=scenario.steps,
        mask=scenario.straggler == "mask",
    )
    return (Turns if layout.colocated else Simulation)(scenario, layout, lengths, ledger).run()


class Simulation:
    """Plays the engines, the trainer and the weight updates around a ledger, event by event."""

    def __init__(
        self, scenario: Scenario, layout: Layout, lengths: Lengths, ledger: Ledger
    ) -> None:
        self._scenario, self._layout, self._lengths = scenario, layout, lengths
        self._ledger = ledger
        self._engines = [SimulatedEngine(scenario) for _ in range(layout.engines)]
        self._rollouts: dict[int, Rollout] = {}
        self._now = self._training_s = self._masked = 0.0
        self._ages: dict[int, float] = {}
        self._ends: list[tuple[float, int]] = []
        """A heap of the engines' next events. An event whose time has since changed is skipped."""
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = itertools.count()
        self._trainer_is_free = self._buffer_is_free = True
        self._awaits_buffer = False

    def run(self) -> Forecast:
        for index in range(len(self._engines)):
            self._ledger.engine_joined(index, 0, self._scenario.slots)
        while not self._ledger.done:
            self._assign()
            self._feed_trainer()
            if not self._decode(until=self._timers[0][0] if self._timers else math.inf):
                self._now, _, action = heapq.heappop(self._timers)
                action()
        trained, seconds = sum(self._ages.values()), self._now
        return Forecast(
            layout=self._layout,
            seconds=seconds,
            tokens_per_s=trained / seconds,
            worst_age=max(self._ages),
            mean_age=sum(age * tokens for age, tokens in self._ages.items()) / trained,
            masked_share=self._masked / (trained + self._masked),
            trainer_busy=self._training_s / seconds,
            engines_busy=sum(each.busy_s for each in self._engines) / seconds / len(self._engines),
        )

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self._now + seconds, next(self._serials), action))

    def _assign(self) -> None:
        ledger = self._ledger
        for group in ledger.stale():
            ledger.drop(group)
            del self._rollouts[group]
        while True:
            for each in ledger.assign():
                if each.group not in self._rollouts:
                    self._rollouts[each.group] = Rollout(each.group, [*self._lengths[each.group]])
                self._engines[each.engine].start(self._rollouts[each.group], self._now)
                self._schedule_end(each.engine)
            if not (recalled := ledger.rebalance()):
                return
            for each in recalled:
                self._engines[each.engine].recall(each.group, self._now)
                self._schedule_end(each.engine)
                ledger.interrupt(each.group)

    def _schedule_end(self, index: int) -> None:
        if (time := self._engines[index].next_end) < math.inf:
            heapq.heappush(self._ends, (time, index))

    def _decode(self, until: float) -> bool:
        """Runs the engines until that time, or until a group is complete: then it returns True."""
        while self._ends and self._ends[0][0] <= until:
            time, index = heapq.heappop(self._ends)
            if time == self._engines[index].next_end:
                whole = self._engines[index].end_sequence()
                self._schedule_end(index)
                if whole:
                    self._now = time
                    self._ledger.finish(whole.group, newest=max(whole.tokens))
                    return True
        return False

    def _feed_trainer(self) -> None:
        ledger = self._ledger
        if not (self._trainer_is_free and (groups := ledger.lease(MAX_GROUPS_PER_LEASE))):
            return
        self._trainer_is_free = False
        self._after(
            self._train(groups), self._commit if ledger.step_is_whole else self._free_trainer
        )

    def _train(self, groups: list[int]) -> float:
        """Counts the groups' tokens by their age, and returns the time that training takes."""
        ledger, computed = self._ledger, 0.0
        for group in groups:
            for version, tokens in self._rollouts.pop(group).tokens.items():
                computed, age = computed + tokens, ledger.version - version
                if age > self._layout.bound and self._scenario.straggler == "mask":
                    self._masked += tokens
                else:
                    self._ages[age] = self._ages.get(age, 0.0) + tokens
        seconds = computed / (self._scenario.train_tokens_per_s * self._layout.ranks)
        self._training_s += seconds
        return seconds

    def _free_trainer(self) -> None:
        self._trainer_is_free = True

    def _commit(self) -> None:
        self._ledger.commit()
        self._assign()  # A group that has gone stale makes new work for the engines.
        self._publish()

    def _publish(self) -> None:
        self._awaits_buffer = False
        if not self._ledger.needs_engines:
            self._free_trainer()
        elif self._buffer_is_free:
            self._buffer_is_free = False
            self._after(self._scenario.publish_s, partial(self._send, self._ledger.version))
        else:
            self._awaits_buffer = True

    def _send(self, version: int) -> None:
        self._free_trainer()
        pause_s = self._scenario.update_s * self._scenario.pause_share
        self._after(self._scenario.update_s - pause_s, partial(self._pause, version, pause_s))

    def _pause(self, version: int, seconds: float) -> None:
        self._switch_engines(version, seconds, self._scenario.on_update == "recompute")
        self._after(seconds, partial(self._switched, version))

    def _switch_engines(self, version: int, pause_s: float, prefill: bool) -> None:
        for index, engine in enumerate(self._engines):
            engine.switch(version, self._now, self._now + pause_s, prefill)
            self._schedule_end(index)

    def _switched(self, version: int) -> None:
        for index in range(len(self._engines)):
            self._ledger.engine_switched(index, version)
        self._buffer_is_free = True
        if self._awaits_buffer:
            self._publish()


class Turns(Simulation):
    """Colocation. The engines generate until a step is whole, and sleep while it is trained.

    After the handover they serve the new version, and prefill the interrupted answers again.
    """

    _step_s = 0.0

    def _feed_trainer(self) -> None:
        ledger = self._ledger
        while self._trainer_is_free and (groups := ledger.lease(MAX_GROUPS_PER_LEASE)):
            self._step_s += self._train(groups)
            if ledger.step_is_whole:
                self._switch_engines(ledger.version, math.inf, prefill=False)
                self._after(self._step_s, self._commit)
                self._trainer_is_free, self._step_s = False, 0.0

    def _publish(self) -> None:
        if self._ledger.needs_engines:
            self._after(self._scenario.handover_on(self._layout.ranks), self._wake)
        else:
            self._free_trainer()

    def _wake(self) -> None:
        self._switch_engines(self._ledger.version, 0.0, prefill=True)
        self._switched(self._ledger.version)
        self._free_trainer()


@dataclass(frozen=True, slots=True)
class Advice:
    """The recommended forecast, the best one for each bound, and all that were simulated."""

    recommended: Forecast
    best: list[Forecast]
    tried: list[Forecast]


def advise(scenario: Scenario, options: list[tuple[int, int]], max_bound: int, seed: int) -> Advice:
    """Searches `options`, from `splits`, for each bound. Every simulation has the same answers."""
    lengths = Lengths(scenario, seed)
    tried: list[Forecast] = []

    def forecast(bound: int, ranks: int, engines: int) -> Forecast:
        tried.append(simulate(scenario, Layout(ranks, engines, bound), lengths))
        return tried[-1]

    best = [best_split(options, partial(forecast, bound)) for bound in _bounds(max_bound)]
    return Advice(_fast_enough(best), best, tried)


def advise_colocation(scenario: Scenario, gpus: int, max_bound: int, seed: int) -> Advice | None:
    """The same with all GPUs in turns; None if a run cannot have so many ranks or engines."""
    engines, lengths = gpus // scenario.tensor_parallel, Lengths(scenario, seed)
    if gpus > MAX_RANKS or not 0 < engines <= MAX_ENGINES:
        return None
    layouts = (Layout(gpus, engines, bound, colocated=True) for bound in _bounds(max_bound))
    best = [simulate(scenario, each, lengths) for each in layouts]
    return Advice(_fast_enough(best), best, best)


def _bounds(highest: int) -> list[int]:
    return [*(each for each in BOUNDS if each < highest), highest]


def _fast_enough(by_bound: list[Forecast]) -> Forecast:
    enough = FAST_ENOUGH * max(each.tokens_per_s for each in by_bound)
    return next(each for each in by_bound if each.tokens_per_s >= enough)


def splits(gpus: int, tensor_parallel: int = 1, min_ranks: int = 1) -> list[tuple[int, int]]:
    """Lists (ranks, engines) by rising ranks, without those within a few percent of the last."""
    kept: list[tuple[int, int]] = []
    for engines in range(min(MAX_ENGINES, (gpus - min_ranks) // tensor_parallel), 0, -1):
        ranks = gpus - engines * tensor_parallel
        grown = not kept or ranks / engines >= (1 + _COARSENESS) * kept[-1][0] / kept[-1][1]
        if grown and ranks <= MAX_RANKS:
            kept.append((ranks, engines))
    if not kept:
        turns = f"; they can take turns, with cluster.colocate=true train.ranks={gpus}"
        raise InputError(
            f"--gpus {gpus} cannot be split into {min_ranks} to {MAX_RANKS:,} ranks (--min-ranks) "
            f"and engines of {tensor_parallel} each (--tensor-parallel)"
            + turns
            * (max(min_ranks, tensor_parallel) <= gpus <= MAX_RANKS)
        )
    return kept


def best_split(
    options: list[tuple[int, int]], forecast: Callable[[int, int], Forecast]
) -> Forecast:
    """Finds the fastest split by golden section: with more ranks, throughput rises, then falls."""
    seen: dict[int, Forecast] = {}

    def speed(at: int) -> float:
        if at not in seen:
            seen[at] = forecast(*options[at])
        return seen[at].tokens_per_s

    low, high = -1, len(options)
    best = round(0.5 * (len(options) - 1))
    speed(best)
    while high - low > 2:
        side = high - best if high - best > best - low else low - best
        probe = best + round(0.382 * side)
        best, worse = (probe, best) if speed(probe) > speed(best) else (best, probe)
        low, high = (worse, high) if worse < best else (low, worse)
    return seen[best]
