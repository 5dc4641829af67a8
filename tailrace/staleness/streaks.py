"""Telling a run in which nothing can be trained from one in which many groups are dropped."""

from typing import NamedTuple


class Streak(NamedTuple):
    """Lost groups with consecutive ids."""

    first: int
    last: int
    cause: str
    """Of the first."""

    @property
    def length(self) -> int:
        return self.last - self.first + 1


class Streaks:
    """Counts lost groups in the order of their admission.

    The order in which they end would mislead, since easy prompts end first and together.
    """

    def __init__(self) -> None:
        self._by_end: dict[int, Streak] = {}

    def add(self, group: int, cause: str) -> Streak:
        """Returns the streak that the group is now part of."""
        own = Streak(group, group, cause)
        before, after = self._by_end.pop(group - 1, own), self._by_end.pop(group + 1, own)
        joined = Streak(before.first, after.last, before.cause)
        self._by_end[joined.first] = self._by_end[joined.last] = joined
        return joined

    def forget(self, oldest: int) -> None:
        """All groups before `oldest` have ended, so the streaks among them cannot grow."""
        self._by_end = {end: each for end, each in self._by_end.items() if each.last + 1 >= oldest}
