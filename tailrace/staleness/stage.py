"""The groups that wait for a stage between generation and training."""

import heapq


class StageQueue:
    """A consumer pulls, is leased groups earliest deadline first, and reports each as done."""

    def __init__(self) -> None:
        self._waiting: list[tuple[int, int]] = []
        self._leased: set[int] = set()
        self._pulling = False

    def __len__(self) -> int:
        return len(self._waiting) + len(self._leased)

    def add(self, group: int, deadline: int) -> None:
        heapq.heappush(self._waiting, (deadline, group))

    def pulled(self) -> None:
        self._pulling = True

    def lease(self, limit: int) -> list[int]:
        count = min(limit, len(self._waiting)) if self._pulling else 0
        groups = [heapq.heappop(self._waiting)[1] for _ in range(count)]
        self._leased.update(groups)
        self._pulling &= not groups
        return groups

    def done(self, group: int) -> None:
        self._leased.remove(group)
