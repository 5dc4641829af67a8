"""The ledger: which group is admitted, continued and trained, and when.

Version `s` is the weights after `s` steps. A group admitted to an engine that holds version
`f` has the deadline `f + bound`, the last version from which it may be trained. With `t` of a
step's `B` groups leased, the ledger keeps, for every deadline `d` of an unleased group:

    unleased groups with deadline <= d   <=   (d - s + 1) * B - t

Admissions and leases happen only if this still holds afterwards, so a straggler's place is
kept free for it. A decision costs time in proportion to the bound, not to the groups in flight.
"""

from collections import Counter, deque
from dataclasses import dataclass
from enum import StrEnum

from tailrace.staleness.sampler import Sampler


class State(StrEnum):
    WAITING = "waiting"
    GENERATING = "generating"
    READY = "ready"
    LEASED = "leased"
    COMMITTED = "committed"
    DROPPED = "dropped"


@dataclass(slots=True)
class Entry:
    """A group in flight. Committed and dropped groups are only counted."""

    row: int
    deadline: int
    state: State = State.WAITING
    engine: int | None = None
    attempt: int = 0


@dataclass(slots=True)
class _Engine:
    version: int
    slots: int
    running: int = 0


@dataclass(frozen=True, slots=True)
class Assignment:
    """Run this group on this engine. Only writes that carry `attempt` are accepted."""

    group: int
    row: int
    engine: int
    attempt: int


class Ledger:
    def __init__(
        self, sampler: Sampler, *, groups_per_step: int, bound: int, steps: int, version: int = 0
    ) -> None:
        self.version = version
        self.admitted = 0
        self.entries: dict[int, Entry] = {}
        self.counts: Counter[State] = Counter(dict.fromkeys(State, 0))
        self.drops_in_a_row = 0
        self._sampler = sampler
        self._batch, self._bound, self._steps = groups_per_step, bound, steps
        self._engines: dict[int, _Engine] = {}
        self._leased: list[int] = []
        # Both by deadline.
        self._unleased: Counter[int] = Counter()
        self._queues: dict[State, dict[int, deque[int]]] = {State.WAITING: {}, State.READY: {}}

    # Engines

    def engine_joined(self, engine: int, version: int, slots: int) -> None:
        """An engine can run `slots` groups at once."""
        self._engines[engine] = _Engine(version, slots)

    def engine_switched(self, engine: int, version: int) -> None:
        self._engines[engine].version = version

    def running_on(self, engine: int) -> int:
        return self._engines[engine].running if engine in self._engines else 0

    # Generation

    def assign(self) -> list[Assignment]:
        """Continues interrupted groups, then admits new ones, as far as the rule allows."""
        assignments = []
        waiting = self._queues[State.WAITING]
        for deadline in sorted(waiting):
            while deadline in waiting and (engine := self._least_loaded(deadline)) is not None:
                assignments.append(self._start(self._dequeue(State.WAITING, deadline), engine))
        while self._wants_groups():
            engine = self._least_loaded(self._earliest_open_deadline())
            if engine is None:
                break
            assignments.append(self._start(self._admit(engine), engine))
        return assignments

    def accepts(self, group: int, attempt: int) -> bool:
        """Whether a worker that holds this attempt may still write to the group."""
        entry = self.entries.get(group)
        return entry is not None and entry.engine is not None and entry.attempt == attempt

    def generated(self, group: int) -> None:
        """A group frees its engine, but is not ready until a later stage has had it."""
        self._leave_engine(group)
        self.drops_in_a_row = 0

    def finish(self, group: int) -> None:
        """A generating group has all that training needs."""
        if self.entries[group].engine is not None:
            self.generated(group)
        self._enqueue(group, State.READY)

    def interrupt(self, group: int) -> None:
        """A generating group lost its engine. It keeps its deadline and its place."""
        self._leave_engine(group)
        self._enqueue(group, State.WAITING)

    def drop(self, group: int) -> None:
        """Gives up a generating group, which frees its place at once."""
        self._leave_engine(group)
        self._release_place(group)
        self._retire(group, State.DROPPED)
        self.drops_in_a_row += 1

    # Training

    def lease(self, limit: int) -> list[int]:
        """Up to `limit` ready groups for the current step, earliest deadline first."""
        groups: list[int] = []
        ready = self._queues[State.READY]
        while ready and len(groups) < limit and len(self._leased) < self._batch:
            deadline = min(ready)
            if any(full < deadline for full in self._full_deadlines()):
                break
            group = self._dequeue(State.READY, deadline)
            self._release_place(group)
            self._move(group, State.LEASED)
            self._leased.append(group)
            groups.append(group)
        return groups

    @property
    def step_is_whole(self) -> bool:
        """The step has all its groups, or the last that the data can give."""
        short = bool(self._leased) and self._sampler.exhausted and not self._unleased
        return len(self._leased) == self._batch or short

    def commit(self) -> list[int]:
        """Ends a whole step, which publishes the next version. Returns its groups."""
        if not self.step_is_whole:
            raise ValueError(f"a step with {len(self._leased)} groups cannot be committed")
        groups, self._leased = self._leased, []
        for group in groups:
            self._retire(group, State.COMMITTED)
        self.version += 1
        return groups

    def abort_step(self) -> None:
        """A failed step returns all its leases."""
        for group in self._leased:
            self._unleased[self.entries[group].deadline] += 1
            self._enqueue(group, State.READY)
        self._leased = []

    @property
    def done(self) -> bool:
        return self.version >= self._steps or (self._sampler.exhausted and not self.entries)

    @property
    def needs_engines(self) -> bool:
        """Whether any token may still have to be generated for training."""
        unfinished = self.counts[State.WAITING] + self.counts[State.GENERATING]
        return unfinished > 0 or self._wants_groups()

    # The rule

    def _wants_groups(self) -> bool:
        places = (self._steps - self.version) * self._batch
        return not self._sampler.exhausted and len(self.entries) < places

    def _full_deadlines(self) -> list[int]:
        """The deadlines, from the current version on, by which no more groups can be trained."""
        full = [self.version] if len(self._leased) == self._batch else []
        due = len(self._leased)
        for deadline in sorted(self._unleased):
            due += self._unleased[deadline]
            if due >= (deadline - self.version + 1) * self._batch:
                full.append(deadline)
        return full

    def _earliest_open_deadline(self) -> int:
        """A new group counts against its own deadline and every later one."""
        return max(self._full_deadlines(), default=self.version - 1) + 1

    def _least_loaded(self, deadline: int) -> int | None:
        """An engine with a free slot whose tokens can be trained as late as `deadline`."""
        fit = [
            (engine.running / engine.slots, -engine.version, index)
            for index, engine in self._engines.items()
            if engine.running < engine.slots and engine.version + self._bound >= deadline
        ]
        return min(fit)[2] if fit else None

    # Bookkeeping

    def _admit(self, engine: int) -> int:
        group, deadline = self.admitted, self._engines[engine].version + self._bound
        self.admitted += 1
        self.entries[group] = Entry(self._sampler.next_row(), deadline)
        self.counts[State.WAITING] += 1
        self._unleased[deadline] += 1
        return group

    def _start(self, group: int, engine: int) -> Assignment:
        entry = self.entries[group]
        entry.engine = engine
        entry.attempt += 1
        self._engines[engine].running += 1
        self._move(group, State.GENERATING)
        return Assignment(group, entry.row, engine, entry.attempt)

    def _leave_engine(self, group: int) -> None:
        entry = self.entries[group]
        if entry.engine is None:
            raise ValueError(f"group {group} is {entry.state}, not generating")
        self._engines[entry.engine].running -= 1
        entry.engine = None

    def _release_place(self, group: int) -> None:
        deadline = self.entries[group].deadline
        self._unleased[deadline] -= 1
        if not self._unleased[deadline]:
            del self._unleased[deadline]

    def _enqueue(self, group: int, state: State) -> None:
        self._move(group, state)
        self._queues[state].setdefault(self.entries[group].deadline, deque()).append(group)

    def _dequeue(self, state: State, deadline: int) -> int:
        queues = self._queues[state]
        group = queues[deadline].popleft()
        if not queues[deadline]:
            del queues[deadline]
        return group

    def _retire(self, group: int, state: State) -> None:
        self._move(group, state)
        del self.entries[group]

    def _move(self, group: int, state: State) -> None:
        entry = self.entries[group]
        self.counts[entry.state] -= 1
        self.counts[state] += 1
        entry.state = state
