"""Continuous batching, without tensors: what the next forward pass computes.

A row is one token history in the KV cache. Requests share a row for as long as their histories
are equal, so a group's prompt, and any start that its answers have in common, is computed once.
A new row copies the longest prefix that another row holds under the current weights.
"""

import bisect
import random
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from tailrace.core.records import Sampling
from tailrace.engines.builtin.messages import Event
from tailrace.engines.protocol import End, Request


@dataclass(slots=True)
class Member:
    """A running request. Its draws depend on its seed alone, not on the batch."""

    request: int
    remaining: int
    draws: random.Random


@dataclass(slots=True, eq=False)
class Row:
    tokens: list[int]
    sampling: Sampling
    members: list[Member]
    cached: int = 0
    """How many of the tokens have their keys and values in the cache."""
    slot: int = -1
    current: bool = True
    """Whether all that is cached was computed by the weights being served."""


@dataclass(frozen=True, slots=True)
class Copy:
    source: int
    target: int
    length: int


@dataclass(frozen=True, slots=True)
class Prefill:
    """Compute positions `start` to `stop` of a slot; those before come from `donor`, if any."""

    slot: int
    start: int
    stop: int
    donor: int | None


@dataclass(slots=True)
class Step:
    """One forward pass. The first `decoding` tokens belong to slots 0, 1, ...; prefills follow."""

    copies: list[Copy] = field(default_factory=list)
    decoding: int = 0
    prefills: list[Prefill] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    sampled: list[Row] = field(default_factory=list)
    sampled_at: list[int] = field(default_factory=list)


class Scheduler:
    def __init__(self, max_sequences: int, prefill_tokens: int, stop_ids: Collection[int]) -> None:
        self._max_sequences, self._prefill_tokens = max_sequences, prefill_tokens
        self._stop_ids = frozenset(stop_ids)
        self._rows: list[Row] = []
        self._queue: deque[tuple[int, Request]] = deque()

    @property
    def running(self) -> int:
        return sum(len(row.members) for row in self._rows)

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def idle(self) -> bool:
        return not self._rows and not self._queue

    def submit(self, number: int, request: Request) -> None:
        self._queue.append((number, request))

    def cancel(self, number: int) -> None:
        self._queue = deque(each for each in self._queue if each[0] != number)
        for row in self._rows:
            row.members = [member for member in row.members if member.request != number]
        self._rows = [row for row in self._rows if row.members]

    def interrupt(self) -> list[Event]:
        numbers = [member.request for row in self._rows for member in row.members]
        numbers += [number for number, _ in self._queue]
        self._rows, self._queue = [], deque()
        return [Event(number, None, end="interrupted") for number in numbers]

    def weights_changed(self, recompute: bool) -> None:
        for row in self._rows:
            if recompute:
                row.cached = 0
            row.current = row.cached == 0

    def schedule(self) -> Step:
        """The next pass. Its rows count as cached from now on."""
        self._admit()
        decoding = [row for row in self._rows if 0 < row.cached == len(row.tokens) - 1]
        prefilling = [row for row in self._rows if not 0 < row.cached == len(row.tokens) - 1]
        step = Step(decoding=len(decoding))
        step.copies = _place(decoding, 0) + _place(prefilling, len(decoding))
        for row in sorted(decoding, key=lambda row: row.slot):
            _compute(step, row, row.cached, row.cached + 1)
        if prefilling:
            self._prefill(step, prefilling)
        return step

    def advance(self, step: Step, draws: Sequence[tuple[int, float]]) -> list[Event]:
        """Takes a token and its log-probability for each member of each sampled row, in order."""
        events = []
        drawn = iter(draws)
        for row in step.sampled:
            branches: dict[int, list[Member]] = {}
            for member in row.members:
                token, logprob = next(drawn)
                member.remaining -= 1
                end: End | None = None if member.remaining else "length"
                end = "stop" if token in self._stop_ids else end
                events.append(Event(member.request, token, logprob, end))
                if end is None:
                    branches.setdefault(token, []).append(member)
            self._branch(row, branches)
        self._rows = [row for row in self._rows if row.members]
        return events

    def _branch(self, row: Row, branches: dict[int, list[Member]]) -> None:
        row.members = []
        while len(branches) > 1:
            token, members = branches.popitem()
            self._rows.append(replace(row, tokens=[*row.tokens, token], members=members))
        if branches:
            token, row.members = branches.popitem()
            row.tokens.append(token)

    def _admit(self) -> None:
        new: dict[tuple[Sampling, tuple[int, ...]], Row] = {}
        for _ in range(min(self.queued, self._max_sequences - self.running)):
            number, request = self._queue.popleft()
            key = (request.sampling, tuple(request.ids))
            row = new.setdefault(key, Row(list(request.ids), request.sampling, []))
            row.members.append(Member(number, request.max_new_tokens, random.Random(request.seed)))
        self._rows += new.values()

    def _prefill(self, step: Step, rows: list[Row]) -> None:
        budget = self._prefill_tokens
        donors = [row for row in self._rows if row.current and row.cached]
        donors.sort(key=lambda row: row.tokens)
        for row in rows:
            start, donor = row.cached, None
            if start == 0:
                # In sorted order, the longest common prefix is with a neighbour.
                at = bisect.bisect(donors, row.tokens, key=lambda other: other.tokens)
                for other in donors[max(at - 1, 0) : at + 1]:
                    if (shared := _shared_prefix(row, other)) > start:
                        start, donor = shared, other.slot
                donors.insert(at, row)
            stop = min(len(row.tokens), start + budget)
            step.prefills.append(Prefill(row.slot, start, stop, donor))
            _compute(step, row, start, stop)
            budget -= stop - start
            if budget == 0:
                return


def _shared_prefix(row: Row, donor: Row) -> int:
    # The last token is always computed: its logits are needed.
    limit = min(len(row.tokens) - 1, donor.cached)
    return next((i for i in range(limit) if row.tokens[i] != donor.tokens[i]), limit)


def _compute(step: Step, row: Row, start: int, stop: int) -> None:
    step.tokens += row.tokens[start:stop]
    step.positions += range(start, stop)
    row.cached = stop
    if stop == len(row.tokens):
        step.sampled.append(row)
        step.sampled_at.append(len(step.tokens) - 1)


def _place(rows: list[Row], first: int) -> list[Copy]:
    """Gives the rows the slots from `first` on without gaps, moving as few as it can."""
    free = set(range(first, first + len(rows)))
    homeless = []
    for row in rows:
        if row.cached and row.slot in free:
            free.remove(row.slot)
        else:
            homeless.append(row)
    copies = []
    for row, slot in zip(homeless, sorted(free), strict=True):
        if row.cached:
            copies.append(Copy(row.slot, slot, row.cached))
        row.slot = slot
    return copies
