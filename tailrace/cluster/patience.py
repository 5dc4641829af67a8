"""Whether a fault is worth a restart."""

from dataclasses import dataclass

from tailrace.core.errors import LastingError, TailraceError, is_lasting


@dataclass(slots=True)
class _Streak:
    first: TailraceError
    version: int
    restarts: int = 0


class Patience:
    """Each role, and the run as a whole, has `limit` restarts between two signs of progress."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._streaks: dict[str, _Streak] = {}

    def verdict(
        self, who: str, error: TailraceError, version: int, worked: bool = True
    ) -> TailraceError | None:
        """The error to end the run with, or None to restart.

        Progress is a `version` beyond any at an earlier fault, with `who` having `worked` since.
        """
        streak = self._streaks.get(who)
        if streak is None or (worked and version > streak.version):
            streak = self._streaks[who] = _Streak(error, version)
        if is_lasting(error) or self._limit == 0:
            return error
        if streak.restarts == self._limit:
            return LastingError(f"{streak.first}; {self._limit} restarts did not help")
        streak.restarts += 1
        return None
