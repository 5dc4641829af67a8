"""The groups that wait for a stage between generation and training."""

import heapq


class StageQueue:
    """A consumer pulls, is leased groups earliest deadline first, and reports each as done."""

    def __init__(self) -> None:
        self._waiting: list[tuple[int, int]] = []
        self._leased: dict[int, int] = {}
        self._pulling = False

    def __len__(self) -> int:
        return len(self._waiting) + len(self._leased)

    def add(self, group: int, deadline: int) -> None:
        heapq.heappush(self._waiting, (deadline, group))

    def pulled(self) -> None:
        self._pulling = True

    def lease(self, limit: int) -> list[int]:
        count = min(limit, len(self._waiting)) if self._pulling else 0
        taken = (heapq.heappop(self._waiting) for _ in range(count))
        groups = {group: deadline for deadline, group in taken}
        self._leased |= groups
        self._pulling &= not groups
        return list(groups)

    def done(self, group: int) -> None:
        del self._leased[group]

    def release(self) -> None:
        """The consumer is gone, and its leases return."""
        for group, deadline in self._leased.items():
            self.add(group, deadline)
        self._leased, self._pulling = {}, False
