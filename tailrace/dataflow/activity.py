"""What each role is doing, as the coordinator sees it: in words for a status, and as a timeline.

In a status, a "stage" is any part of the pipeline, such as rollout, trainer or weights. The scoring
stages of `dataflow.stages` are some of them.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tailrace.core.errors import counted
from tailrace.core.metrics import Seconds, Span
from tailrace.dataflow.engine_pool import Membership
from tailrace.dataflow.stages import StageQueue
from tailrace.dataflow.turns import Turns
from tailrace.staleness.ledger import Ledger, State
from tailrace.staleness.versions import Versions

MAX_UNREAD_SPANS = 20_000
SHOWN_ENGINES = 8
"""The trace has every engine; a status, which is sent ten times a second, has only this many."""

_Track = tuple[str, int]
_TrainerWork = Literal["loading", "training", "publishing", "saving", "halting", "exporting"]
_TrainerWait = Literal["pulling", "committed", "exported"]


@dataclass(slots=True)
class Activity:
    """What the coordinator last heard from the roles."""

    membership: Membership
    stages: dict[str, StageQueue]
    """The queues of the scoring stages that whole groups wait for."""
    turns: Turns | None = None
    """Under colocation, who has the GPUs."""
    trainer: _TrainerWork | _TrainerWait = "loading"
    saving: bool = False

    @property
    def trainer_state(self) -> str:
        """`trainer`, except that a colocated one does not work until it has the GPUs."""
        if not self.turns or self.turns.trainer_has_gpus or self.trainer == "exported":
            return self.trainer
        return "handover" if self.turns.is_changing else "pulling"


def describe_stages(activity: Activity, ledger: Ledger, versions: Versions) -> dict[str, str]:
    """What each part of the pipeline is doing or waiting for, in words."""
    membership = activity.membership
    stages = {
        "rollout": _rollout(activity, ledger, versions),
        "reward": f"scoring {membership.scoring} samples" if membership.scoring else "idle",
        "trainer": _trainer(activity, ledger),
        "weights": _weights(versions),
    }
    if membership.acting:
        stages["agent"] = f"playing {counted(membership.acting, 'episode')}"
    for name, queue in activity.stages.items():
        if queue:
            stages[name] = f"computing for {counted(len(queue), 'group')}"
    if activity.saving:
        stages["checkpoint"] = "writing"
    if versions.evaluating:
        names = ", ".join(sorted(versions.evaluating))
        stages["evaluation"] = f"running {names} on version {versions.evaluated_version}"
    return stages


def blocking_stage(activity: Activity, versions: Versions) -> str:
    """The part of the pipeline that the others wait for, when nothing moves."""
    membership = activity.membership
    decoding = membership.requests > 0
    is_trainers_turn = activity.turns and activity.turns.is_trainers
    if membership.absent and not (decoding or is_trainers_turn):
        return "rollout"
    if activity.trainer_state not in ("pulling", "committed", "exported"):
        # A handover waits for the side that has the GPUs.
        return "trainer" if is_trainers_turn or not activity.turns else "rollout"
    if membership.silent:
        # A silent worker's last report is out of date, and a weight update waits for it too.
        return "rollout"
    is_moving = versions.moving is not None
    work: dict[str, object] = {"reward": membership.scoring, "agent": membership.acting}
    work |= {**activity.stages, "evaluation": versions.evaluating, "weights": is_moving}
    work["checkpoint"] = activity.saving
    if not decoding and (busy := [name for name, has in work.items() if has]):
        # Colocated agents are held until the update is done.
        return "weights" if activity.turns and is_moving else busy[0]
    return "evaluation" if versions.evaluating else "rollout"


def _trainer_activity(activity: Activity, ledger: Ledger, versions: Versions) -> str:
    """The trainer's activity for the timeline. A wait names its cause."""
    state = activity.trainer_state
    if state == "pulling":
        stage = blocking_stage(activity, versions)
        if stage == "rollout" and ledger.counts[State.READY]:
            stage = "straggler"
        return f"waiting for {stage}"
    # The staging buffer keeps a version until the evaluating engine has room for it.
    held_up_by = "evaluation" if versions.evaluating and versions.moving is None else "weights"
    waits = {"committed": f"waiting for {held_up_by}", "exported": "idle"}
    return "waiting for handover" if state == "handover" else waits.get(state, state)


def _engine_activity(activity: Activity, versions: Versions, index: int) -> str:
    engine = versions.engines[index]
    if activity.turns and activity.turns.is_asleep(index):
        return "asleep"
    if engine.busy == "switching" or (engine.busy == "fetching" and not engine.has_spare_buffer):
        return "updating"
    if not activity.membership.workers[index].has_requests:
        return "idle"
    return "evaluating" if index == versions.evaluator and versions.evaluating else "generating"


def _rollout(activity: Activity, ledger: Ledger, versions: Versions) -> str:
    if silent := activity.membership.silent:
        return f"no heartbeat from {_engines(silent)}"
    if activity.turns and activity.turns.is_trainers:
        return "waiting for the trainer to leave the GPUs"
    if activity.trainer_state == "handover":
        return "leaving the GPUs to the trainer"
    if groups := ledger.counts[State.GENERATING] - sum(map(len, activity.stages.values())):
        where = _engines({index for index in versions.engines if ledger.running_on(index)})
        return f"generating {counted(groups, 'group')} on {where}"
    if absent := activity.membership.absent:
        return f"waiting for {', '.join(sorted(map(str, absent)))} to start"
    if all(engine.serving is None for engine in versions.engines.values()):
        return "waiting for the first weights"
    if ledger.needs_engines:
        return "waiting for newer weights (at the staleness bound)"
    return "done"


def _engines(indices: set[int]) -> str:
    if len(indices) >= 5:
        return f"{len(indices)} engines"
    return f"engine {', '.join(map(str, sorted(indices)))}"


def _trainer(activity: Activity, ledger: Ledger) -> str:
    if ledger.done and activity.trainer == "pulling":
        return "has no step left"
    step = ledger.version + 1
    waiting = "a straggler" if ledger.counts[State.READY] else "rollouts"
    if activity.turns and activity.turns.starting:
        waiting = "an engine to start on its GPUs"
    leased = counted(ledger.counts[State.LEASED], "group")
    return {
        "loading": "loading the model",
        "pulling": f"waiting for {waiting} (step {step} has {leased})",
        "training": f"training step {step}",
        "committed": "waiting for the previous weights to be sent",
        "publishing": f"publishing version {ledger.version}",
        "saving": f"copying version {ledger.version} for a checkpoint",
        "halting": "stopping",
        "exporting": f"exporting version {ledger.version}",
        "exported": "done",
        "handover": "handing the GPUs over",
    }[activity.trainer_state]


def _weights(versions: Versions) -> str:
    if versions.moving is not None:
        return f"sending version {versions.moving}"
    held = sorted({each.serving for each in versions.engines.values() if each.serving is not None})
    return f"engines hold version {', '.join(map(str, held))}" if held else "none sent yet"


class Timeline:
    """Records each role's activities as spans, and adds their lengths to `seconds`."""

    def __init__(
        self, activity: Activity, ledger: Ledger, versions: Versions, seconds: Seconds
    ) -> None:
        self._activity, self._ledger, self._versions = activity, ledger, versions
        self._seconds = seconds
        self._open: dict[_Track, tuple[str, float]] = {}
        self._counted_at: dict[_Track, float] = {}
        self._closed: deque[Span] = deque(maxlen=MAX_UNREAD_SPANS)

    def note(self, now: float, workers: Iterable[int]) -> None:
        """Updates the tracks after a batch of messages; of the workers, only those given."""
        activity, versions = self._activity, self._versions
        self._set(("trainer", 0), _trainer_activity(activity, self._ledger, versions), now)
        self._set(("sender", 0), "idle" if versions.moving is None else "sending", now)
        for name, queue in activity.stages.items():
            if queue or (name, 0) in self._open:
                self._set((name, 0), "computing" if queue else "idle", now)
        for index in workers:
            if index in activity.membership.workers:
                self._note_worker(index, now)

    def settle(self, now: float) -> None:
        """Brings every track, and the totals, up to now."""
        workers = self._activity.membership.workers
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
        shown = {0, *sorted(self._activity.membership.workers)[:SHOWN_ENGINES]}
        tracks = (track for track in self._open if track[1] in shown)
        return [Span(*track, *self._open[track], now) for track in tracks]

    def _note_worker(self, index: int, now: float) -> None:
        scoring = self._activity.membership.workers[index].load.scoring
        self._set(("engine", index), _engine_activity(self._activity, self._versions, index), now)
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
