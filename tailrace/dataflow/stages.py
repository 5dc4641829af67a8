"""What each stage of a run is doing or waiting for, in words."""

from dataclasses import dataclass, field
from typing import Literal

from tailrace.core.errors import counted
from tailrace.dataflow.roster import Roster
from tailrace.staleness.ledger import Ledger, State
from tailrace.staleness.stage import StageQueue
from tailrace.staleness.versions import Versions

TrainerState = Literal[
    "loading",
    "pulling",
    "training",
    "committed",
    "publishing",
    "saving",
    "halting",
    "exporting",
    "exported",
]


@dataclass(slots=True)
class Activity:
    """What the coordinator last heard from the roles."""

    roster: Roster
    trainer: TrainerState = "loading"
    saving: bool = False
    reference: StageQueue = field(default_factory=StageQueue)


def describe_stages(activity: Activity, ledger: Ledger, versions: Versions) -> dict[str, str]:
    roster = activity.roster
    stages = {
        "rollout": _rollout(activity, ledger, versions),
        "reward": f"scoring {roster.scoring} samples" if roster.scoring else "idle",
        "trainer": _trainer(activity, ledger),
        "weights": _weights(versions),
    }
    if roster.acting:
        stages["agent"] = f"playing {counted(roster.acting, 'episode')}"
    if activity.reference:
        stages["reference"] = f"computing for {counted(len(activity.reference), 'group')}"
    if activity.saving:
        stages["checkpoint"] = "writing"
    if versions.evaluating:
        version = versions.evaluated_version
        names = ", ".join(sorted(versions.evaluating))
        stages["evaluation"] = f"running {names} on version {version}"
    return stages


def holdup(activity: Activity, versions: Versions) -> str:
    """The stage that the others wait for, when nothing moves."""
    decoding = activity.roster.requests > 0
    if activity.roster.absent and not decoding:
        stage = "rollout"
    elif activity.trainer not in ("pulling", "committed", "exported"):
        stage = "trainer"
    elif activity.roster.silent:
        # What it last reported is out of date, and an update waits for it too.
        stage = "rollout"
    elif not decoding and (busy := _busy_stage(activity)):
        stage = busy
    elif versions.evaluating:
        stage = "evaluation"
    elif versions.moving is not None and not decoding:
        stage = "weights"
    else:
        stage = "rollout"
    return stage


def _busy_stage(activity: Activity) -> str | None:
    work = {
        "checkpoint": activity.saving,
        "reward": activity.roster.scoring,
        "agent": activity.roster.acting,
        "reference": activity.reference,
    }
    return next((stage for stage, has_work in work.items() if has_work), None)


def trainer_activity(activity: Activity, ledger: Ledger, versions: Versions) -> str:
    """A word for the timeline, which for a wait names the cause."""
    if activity.trainer == "pulling":
        stage = holdup(activity, versions)
        if stage == "rollout" and ledger.counts[State.READY]:
            stage = "straggler"
        return f"waiting for {stage}"
    held_up_by = "evaluation" if _weights_await_evaluation(versions) else "weights"
    waits = {"committed": f"waiting for {held_up_by}", "exported": "idle"}
    return waits.get(activity.trainer, activity.trainer)


def engine_activity(activity: Activity, versions: Versions, index: int) -> str:
    engine = versions.engines[index]
    if engine.busy == "switching" or (engine.busy == "fetching" and not engine.has_spare_buffer):
        return "updating"
    if not activity.roster.workers[index].has_requests:
        return "idle"
    return "evaluating" if index == versions.evaluator and versions.evaluating else "generating"


def _weights_await_evaluation(versions: Versions) -> bool:
    """The staging buffer keeps a version until the evaluator has room for it."""
    return bool(versions.evaluating) and versions.moving is None


def _rollout(activity: Activity, ledger: Ledger, versions: Versions) -> str:
    if silent := activity.roster.silent:
        return f"no heartbeat from {_engines(silent)}"
    if groups := ledger.counts[State.GENERATING] - len(activity.reference):
        where = _engines({index for index in versions.engines if ledger.running_on(index)})
        return f"generating {counted(groups, 'group')} on {where}"
    if absent := activity.roster.absent:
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
    }[activity.trainer]


def _weights(versions: Versions) -> str:
    if versions.moving is not None:
        return f"sending version {versions.moving}"
    held = sorted(
        {engine.serving for engine in versions.engines.values() if engine.serving is not None}
    )
    return f"engines hold version {', '.join(map(str, held))}" if held else "none sent yet"
