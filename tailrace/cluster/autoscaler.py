"""The autoscaler: how many engines a run should have, judged from where its time went."""

from tailrace.core.metrics import PolicyStatus
from tailrace.core.recipe.config import AutoscaleConfig
from tailrace.monitoring.bottleneck import BUSY, Shares

STARVING = 0.2
"""Engines are added if the trainer waits for rollouts for more than this share of its time."""
FED, ROOM = 0.05, 0.9
"""One is drained if it waits for less than `FED`, and the rest would be less busy than `ROOM`."""


class Autoscaler:
    """Compares the trainer's waiting with the engines' load, over a window of time."""

    def __init__(self, config: AutoscaleConfig) -> None:
        self._config = config
        self._since: tuple[float, PolicyStatus] | None = None

    def decide(self, now: float, status: PolicyStatus, engines: int) -> tuple[int, str]:
        """The number of engines to have instead of `engines`, and the reason for a change."""
        config = self._config
        if not config.max_engines:
            return engines, ""
        if self._since is None or self._since[1].serving != status.serving:
            self._since = now, status
        began, first = self._since
        # Judge only whole steps: within one, first the trainer waits and then the engines do.
        if (
            now - began < config.window_s
            or status.version < first.version + 2
            or not status.new_steps
        ):
            return engines, ""
        self._since = now, status
        shares = Shares(status.totals.seconds, first.totals.seconds)
        starved, busy = shares.of("trainer", "waiting for rollout"), shares.busy("engine")
        serving = len(status.serving)
        if starved > STARVING and busy > BUSY and serving >= engines < config.max_engines:
            # In proportion to the shortage, but at most twice as many.
            more = max(1, min(engines, int(engines * starved / max(1 - starved, 0.01))))
            why = f"since the trainer waited {starved:.0%} of the time for rollouts"
            return min(engines + more, config.max_engines), why
        if starved < FED and busy * serving < ROOM * (engines - 1) and engines > config.min_engines:
            return engines - 1, f"since they were idle {1 - busy:.0%} of the time"
        return engines, ""
