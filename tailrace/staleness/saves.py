"""When a checkpoint is due, and what checkpoints have cost the run."""

MAX_SHARE = 0.05
"""The share of a run's time that checkpoints may take."""
LEAST_INTERVAL_S = 600.0
_NOTICEABLE_S = 5.0


class SaveSchedule:
    """Decides when to save. Call `began` with each save, and `observe` whenever anything changes.

    A save is due at every multiple of `every`. Without that it is timed: the interval runs from
    the end of the last save, and is so long that even the writing takes less than `MAX_SHARE`.
    """

    def __init__(self, every: int | None, now: float) -> None:
        self._every = every
        self._began_at: float | None = None
        """When the save that is being written began."""
        self._ended_at = self._observed_at = self._written_at = now
        self._took_s, self._held_s, self._holding = 0.0, 0.0, False
        self._first: tuple[float, int] | None = None
        """The time and version of the first save."""
        self._version = 0
        self.warnings: dict[str, str] = {}

    def is_due(self, now: float, version: int) -> bool:
        """Whether to save this version, if that holds up no trainer."""
        if self._every is not None:
            return self._every > 0 and version % self._every == 0
        return self._began_at is None and now > self._ended_at + self._interval_s()

    def is_urgent(self, now: float, version: int) -> bool:
        """Whether to save even in the middle of a step, and have free trainers wait for busy ones.

        So a timed save is made even if a step is very long, or policies never rest at once.
        """
        return self.is_due(now - LEAST_INTERVAL_S, version)

    def began(self, now: float, version: int) -> None:
        self._began_at = self._written_at = now
        self._first, self._version = self._first or (now, version), version

    def heard(self, now: float, held_s: float) -> None:
        """A rank has written more. Its optimizer has waited `held_s` for the copy to the host."""
        self._written_at, self._held_s = now, self._held_s + held_s

    def observe(self, now: float, writing: bool, holding: bool) -> None:
        """`holding` says that from now on a trainer could train, but for a checkpoint."""
        self._held_s += (now - self._observed_at) * self._holding
        self._observed_at, self._holding = now, holding
        if self._began_at is not None and not writing:
            self._took_s, self._ended_at, self._began_at = now - self._began_at, now, None
            self._judge_cost(now)

    def tick(self, now: float, suspended_s: float, stall_timeout_s: float) -> None:
        """Leaves out the time for which the job was suspended, and notices a save that hangs."""
        self._observed_at = min(now, self._observed_at + suspended_s)
        if self._began_at is None:
            return
        self._began_at = min(now, self._began_at + suspended_s)
        self._written_at = min(now, self._written_at + suspended_s)
        if now - self._written_at > stall_timeout_s:
            self.warnings[f"hangs at {self._version}"] = (
                f"nothing of the checkpoint of version {self._version} has been written for "
                f"{stall_timeout_s:g} s, and no other can follow it; see whether the disk of "
                "run.dir answers"
            )

    def _interval_s(self) -> float:
        return max(LEAST_INTERVAL_S, self._took_s / MAX_SHARE)

    def _judge_cost(self, now: float) -> None:
        """Warns if `checkpoint.every` costs too much. One save alone says too little."""
        if not self._every or not self._first or self._version == self._first[1]:
            return
        spent_s = now - self._first[0]
        if "cost" in self.warnings or self._held_s < max(_NOTICEABLE_S, MAX_SHARE * spent_s):
            return
        self.warnings["cost"] = (
            f"checkpoint.every={self._every} has held up the trainer for "
            f"{min(1, self._held_s / spent_s):.0%} of the time, since a save takes "
            f"{self._took_s:,.1f} s; raise it, or unset it for timed checkpoints, which hold up "
            "no step"
        )
