"""The ledger's queues of groups, one for each deadline."""

import itertools
from collections import OrderedDict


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
