"""Where each role's time goes, as the coordinator sees it."""

from collections import deque
from collections.abc import Iterable

from tailrace.core.metrics import Seconds, Span
from tailrace.dataflow.stages import Activity, engine_activity, trainer_activity
from tailrace.staleness.ledger import Ledger
from tailrace.staleness.versions import Versions

MAX_UNREAD_SPANS = 20_000
SHOWN_ENGINES = 8
"""The trace has every engine; a status, which is sent ten times a second, only so many."""

_Track = tuple[str, int]


class Timeline:
    def __init__(
        self, activity: Activity, ledger: Ledger, versions: Versions, seconds: Seconds
    ) -> None:
        """It adds to `seconds`."""
        self._activity, self._ledger, self._versions = activity, ledger, versions
        self._seconds = seconds
        self._open: dict[_Track, tuple[str, float]] = {}
        self._counted_at: dict[_Track, float] = {}
        self._closed: deque[Span] = deque(maxlen=MAX_UNREAD_SPANS)

    def note(self, now: float, workers: Iterable[int]) -> None:
        """After messages, among whose senders were these `workers`."""
        activity, versions = self._activity, self._versions
        self._set(("trainer", 0), trainer_activity(activity, self._ledger, versions), now)
        self._set(("sender", 0), "idle" if versions.moving is None else "sending", now)
        if activity.reference or ("reference", 0) in self._open:
            self._set(("reference", 0), "computing" if activity.reference else "idle", now)
        for index in workers:
            if index in activity.roster.workers:
                self._note_worker(index, now)

    def settle(self, now: float) -> None:
        """Brings every track, and the totals, up to now."""
        workers = self._activity.roster.workers
        for index in workers:
            self._note_worker(index, now)
        for track in list(self._open):
            self._count(track, now)
            if track[0] in ("engine", "reward") and track[1] not in workers:
                self._close(track, now)

    def take_closed(self) -> list[Span]:
        spans = list(self._closed)
        self._closed.clear()
        return spans

    def open_spans(self, now: float) -> list[Span]:
        shown = {0, *sorted(self._activity.roster.workers)[:SHOWN_ENGINES]}
        tracks = (track for track in self._open if track[1] in shown)
        return [Span(*track, *self._open[track], now) for track in tracks]

    def _note_worker(self, index: int, now: float) -> None:
        scoring = self._activity.roster.workers[index].load.scoring
        self._set(("engine", index), engine_activity(self._activity, self._versions, index), now)
        self._set(("reward", index), "scoring" if scoring else "idle", now)

    def _set(self, track: _Track, activity: str, now: float) -> None:
        if track in self._open:
            if self._open[track][0] == activity:
                return
            self._close(track, now)
        self._open[track], self._counted_at[track] = (activity, now), now

    def _count(self, track: _Track, now: float) -> None:
        spent, activity = self._seconds.setdefault(track[0], {}), self._open[track][0]
        spent[activity] = spent.get(activity, 0.0) + now - self._counted_at[track]
        self._counted_at[track] = now

    def _close(self, track: _Track, now: float) -> None:
        self._count(track, now)
        del self._counted_at[track]
        span = Span(*track, *self._open.pop(track), now)
        if span.activity != "idle":
            self._closed.append(span)
