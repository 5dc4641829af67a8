"""Telling a reward that always hangs from one that hangs now and then."""

WAVES, ROWS, SAMPLES = 4, 8, 48
SAMPLES_OF_ANY_ROWS = 256
"""For data that has fewer than `ROWS` rows."""


class Hangs:
    """The timeouts of one function since its last success.

    Hung calls outlast the healthy ones beside them, and so end together. Therefore only those
    count that began after the last success, and they must come in several waves: each of calls
    that began after the wave before had timed out.
    """

    def __init__(self) -> None:
        self.rows: set[int] = set()
        self.samples = self._waves = 0
        self._succeeded_at = self._wave_ended_at = float("-inf")
        self._patience = 1

    def succeeded(self, now: float) -> None:
        self.rows.clear()
        self.samples = self._waves = 0
        self._succeeded_at, self._patience = now, 2

    def timed_out(self, row: int, samples: int, began_at: float, now: float) -> None:
        if began_at < self._succeeded_at:
            return
        self.rows.add(row)
        self.samples += samples
        if began_at >= self._wave_ended_at:
            self._waves, self._wave_ended_at = self._waves + 1, now

    @property
    def is_hopeless(self) -> bool:
        """A function that has succeeded before is given twice as long."""
        waves, rows, samples = (
            each / self._patience for each in (self._waves, len(self.rows), self.samples)
        )
        is_widespread = rows >= ROWS or samples >= SAMPLES_OF_ANY_ROWS
        return waves >= WAVES and samples >= SAMPLES and is_widespread
