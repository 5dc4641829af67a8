"""The limit on the memory of kept sets, whose size only the model's answers tell."""

from collections.abc import Callable, Iterable

from tailrace.core.columns import KEPT
from tailrace.core.recipe.config import Recipe
from tailrace.core.records import Group, Segment

_COUNTS = 16
"""The held sets are counted again whenever this part of the limit has come in."""


class SetsLimit:
    """Says when the sets of the groups that a run holds have outgrown `rollout.sets_memory_gb`."""

    def __init__(self, recipe: Recipe, memory: int, held: Callable[[], Iterable[Group]]) -> None:
        """By default the host's `memory` must also hold the copies of the workers, the stages, a
        checkpoint and two for each rank."""
        given, copies = recipe.rollout.sets_memory_gb, 6 + 2 * min(recipe.train.ranks, 8)
        self._limit, self._held = given * 2**30 if given else memory / copies, held
        self._uncounted = 0

    def failure_after(self, stored: Segment) -> str:
        """Why the run must end now that this segment is stored, or "" if it need not."""
        self._uncounted += _size(stored)
        if self._uncounted < self._limit / _COUNTS:
            return ""
        self._uncounted = 0
        trajectories = (each for group in self._held() for each in group.trajectories())
        segments = [each for t in trajectories for each in t.segments if KEPT.name in each.columns]
        if (size := sum(map(_size, segments))) <= self._limit:
            return ""
        tokens = sum(each.length for each in segments)
        return (
            f"the sets that rollout.top_p and rollout.top_k keep take {size // tokens:,} bytes a "
            f"token, and have outgrown their {self._limit / 2**30:.3g} GiB. Raise "
            "rollout.sets_memory_gb, or start a run with a rollout.top_k that cuts more, such as 50"
        )


def _size(segment: Segment) -> int:
    return 4 * len(segment.columns.get(KEPT.name, ()))
