"""The ledger's indexes: its groups by deadline, and its engines by load, so no decision scans."""

import heapq
import itertools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

_Rank = tuple[float, int, int]
"""A sort key, lowest first, whose last item is the engine's index."""


class Queues:
    """A FIFO queue of group ids for each deadline. Any group can be removed in constant time."""

    def __init__(self) -> None:
        self._queues: dict[int, OrderedDict[int, int]] = {}
        """By deadline, a map from each group to its arrival number."""
        self._arrivals = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, deadline: int, group: int) -> None:
        if deadline not in self._queues:
            self._queues[deadline] = OrderedDict()
        self._queues[deadline][group] = next(self._arrivals)

    def discard(self, deadline: int, group: int) -> bool:
        """Removes a group, and returns whether it was there."""
        queue = self._queues.get(deadline)
        if queue is None or queue.pop(group, None) is None:
            return False
        if not queue:
            del self._queues[deadline]
        return True

    def deadlines(self) -> list[int]:
        return sorted(self._queues)

    def first(self, deadline: int) -> int | None:
        return next(iter(self._queues.get(deadline, ())), None)

    def last(self, deadline: int) -> int:
        return next(reversed(self._queues[deadline]))

    def longest_waiting(self) -> int:
        heads = (next(iter(queue.items())) for queue in self._queues.values())
        return min((arrival, group) for group, arrival in heads)[1]

    def overdue(self, version: int) -> list[int]:
        """The groups whose deadline is before `version`, in the order of arrival."""
        queues = (queue for deadline, queue in self._queues.items() if deadline < version)
        return [group for _, group in sorted((n, g) for each in queues for g, n in each.items())]


@dataclass(slots=True)
class EngineSlots:
    """One engine as the ledger sees it: its version, its capacity and its groups."""

    version: int
    slots: int
    """How many groups it may hold, half of which it decodes at once; 0 once it is drained."""
    seniority: int
    groups: set[int] = field(default_factory=set)

    @property
    def excess(self) -> int:
        """How many of its groups are queued; negative if it could decode more."""
        return len(self.groups) - math.ceil(self.slots / 2)


class _Ranking:
    """A min-heap of engines with lazy deletion: an outdated rank is dropped at the top."""

    def __init__(self) -> None:
        self.ranks: dict[int, _Rank] = {}
        self._heap: list[_Rank] = []

    def update(self, index: int, rank: _Rank | None) -> None:
        if rank is None:
            self.ranks.pop(index, None)
        else:
            self.ranks[index] = rank
            heapq.heappush(self._heap, rank)
            if len(self._heap) > 2 * len(self.ranks) + 16:
                self._heap = list(self.ranks.values())
                heapq.heapify(self._heap)

    def first(self) -> _Rank:
        while self.ranks.get(self._heap[0][-1]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0]


class Occupancy:
    """All engines' slots. Finds the engine for a new group, and the pair to rebalance."""

    def __init__(self) -> None:
        self.engines: dict[int, EngineSlots] = {}
        self._joins = itertools.count()
        self._open: defaultdict[int, _Ranking] = defaultdict(_Ranking)
        """The engines with a free slot, by version."""
        self._idle, self._crowded = _Ranking(), _Ranking()

    def join(self, index: int, version: int, slots: int) -> None:
        if index in self.engines:
            self._close(index)
        self.engines[index] = EngineSlots(version, slots, next(self._joins))
        self._rank(index)

    def leave(self, index: int) -> None:
        """Removes an engine, which must hold no groups by now."""
        self.drain(index)
        del self.engines[index]

    def switch(self, index: int, version: int) -> None:
        self._close(index)
        self.engines[index].version = version
        self._rank(index)

    def resize(self, index: int, slots: int) -> None:
        """Changes an engine's capacity, unless it is drained."""
        if self.engines[index].slots not in (0, slots):
            self.engines[index].slots = slots
            self._rank(index)

    def drain(self, index: int) -> None:
        self.engines[index].slots = 0
        self._rank(index)

    def add(self, index: int, group: int) -> None:
        self.engines[index].groups.add(group)
        self._rank(index)

    def remove(self, index: int, group: int) -> None:
        self.engines[index].groups.remove(group)
        self._rank(index)

    def has_room(self, index: int, oldest: int) -> bool:
        engine = self.engines.get(index)
        return engine is not None and len(engine.groups) < engine.slots and engine.version >= oldest

    def emptiest(self, oldest: int, among: Callable[[int], bool] | None = None) -> int | None:
        """The least loaded engine with a free slot and version `oldest` or later.

        Ties go to the newest version. With the filter `among`, it scans all such engines.
        """
        rankings = (each for version, each in self._open.items() if version >= oldest)
        if among is None:
            ranks = [each.first() for each in rankings]
        else:
            ranks = [rank for each in rankings for n, rank in each.ranks.items() if among(n)]
        return min(ranks)[-1] if ranks else None

    def imbalance(self) -> tuple[EngineSlots, EngineSlots] | None:
        """The most crowded engine and the idle one with the newest version, if both exist."""
        if not (self._crowded.ranks and self._idle.ranks):
            return None
        return self.engines[self._crowded.first()[-1]], self.engines[self._idle.first()[-1]]

    def _rank(self, index: int) -> None:
        engine = self.engines[index]
        load, excess, newness = len(engine.groups), engine.excess, -engine.version
        if load < engine.slots:
            self._open[engine.version].update(index, (load / engine.slots, newness, index))
        else:
            self._close(index)
        idle = engine.slots and not load
        self._idle.update(index, (newness, engine.seniority, index) if idle else None)
        self._crowded.update(index, (-excess, engine.seniority, index) if excess > 0 else None)

    def _close(self, index: int) -> None:
        version = self.engines[index].version
        if ranking := self._open.get(version):
            ranking.update(index, None)
            if not ranking.ranks:
                del self._open[version]
