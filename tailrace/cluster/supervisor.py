"""Seeing a run through to its end.

Without the trainer or the coordinator, or after a stall, a new shift starts every role again from
the last checkpoint. `RunAttempt` replaces any other role while the run goes on.
"""

import contextlib
import shutil
import tempfile
import time
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from tailrace.cluster.autoscaler import Autoscaler
from tailrace.cluster.launch.launcher import Launcher, RoleId, new_incarnation
from tailrace.cluster.rollback import roll_back
from tailrace.cluster.signals import Interrupted
from tailrace.core.checkpoint import checkpoints
from tailrace.core.errors import (
    Failure,
    FatalError,
    InputError,
    KilledError,
    RunError,
    StopError,
    TailraceError,
    is_fatal,
)
from tailrace.core.metrics import Restart, RoleProcess, RunStatus
from tailrace.core.plan import Launch, PolicyPlan, RunPlan
from tailrace.core.roles import ROLES, role_of, split_role
from tailrace.core.rundir import RunDir, append_lines, write_json
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, Peer
from tailrace.planning.placement import added_devices

# Whether a fault is worth a restart.


@dataclass(slots=True)
class _Streak:
    first: TailraceError
    version: int
    restarts: int = 0


class RestartPolicy:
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
        if is_fatal(error) or self._limit == 0:
            return error
        if streak.restarts == self._limit:
            return FatalError(f"{streak.first}; {self._limit} restarts did not help")
        streak.restarts += 1
        return None


# One start of a run's roles: watching them, and replacing, adding and draining workers.


POLL_S = 0.1
_LOADING_S = 600.0


class AttemptFailed(Exception):
    """The shift is over, for the error that is its argument."""


class Observer(Protocol):
    def update(self, status: RunStatus, stopping: bool) -> None:
        """`stopping` says that a signal has come."""

    def restarted(self, restart: Restart) -> None: ...

    def scaled(self, engines: int, why: str) -> None: ...

    def warn(self, text: str) -> None: ...


class SupervisorState:
    """What outlasts a shift."""

    def __init__(self, plan: PolicyPlan, signals: list[int]) -> None:
        self.signals, self.engines = signals, len(plan.engines)
        self.failure: TailraceError | None = None
        self.version, self.has_run = 0, False
        self.total_steps = 0
        """Summed over all policies."""
        self._patience = RestartPolicy(plan.recipe.cluster.max_restarts)

    def judge(self, who: str, error: TailraceError, worked: bool = True) -> TailraceError | None:
        """The error to end the run with, or None to restart."""
        if not self.has_run and not isinstance(error, KilledError):
            return error  # What cannot start once will not start again.
        return self._patience.verdict(who, error, self.total_steps, worked)


class RunAttempt:
    def __init__(
        self, launcher: Launcher, launch: Launch, course: SupervisorState, observer: Observer
    ) -> None:
        # A bus of its own, so that nothing from an earlier shift can be heard.
        scratch = tempfile.mkdtemp(prefix="", dir=launch.scratch)
        address = f"ipc://{scratch}/bus"
        self._launch = replace(
            launch, scratch=scratch, address=address, incarnation=new_incarnation()
        )
        self._launcher, self._course, self._observer = launcher, course, observer
        self._plan, self._run_dir = launch.plan, RunDir(launch.run_dir)
        self._link = Link(address, Peer("command"))
        self._autoscaler = Autoscaler(launch.plan.recipe.autoscale)
        self._status: RunStatus | None = None
        self._stop_sent = False
        self._listed: list[RoleProcess] = []
        self._announced: dict[RoleId, str] = {}
        """The lives that are to start once the coordinator expects them."""
        self._worked: set[RoleId] = set()
        self._devices = dict(enumerate(launch.plan.placement.engines))
        """Of every engine that the shift has had. A drained one's index is used again."""
        self._draining: set[int] = set()
        course.version = course.total_steps = 0

    def run(self) -> None:
        try:
            for place in _role_ids(self._launch.run):
                self._start(place, self._launch.incarnation)
            while (status := self._watch()).phase not in ("done", "stopped"):
                self._check(POLL_S)
            if status.phase == "stopped" and (status.failure or self._course.failure):
                raise AttemptFailed(Failure(status.failure, fatal=status.fatal).error())
        except AttemptFailed:
            self._launcher.kill(*self._launcher.incarnations)
            shutil.rmtree(self._launch.scratch, ignore_errors=True)
            raise
        finally:
            self._link.close()

    def _start(self, place: RoleId, incarnation: str) -> None:
        (role, policy), index = split_role(place[0]), place[1]
        launch = replace(self._launch.of(policy), incarnation=incarnation)
        if role == "rollout":
            launch = replace(launch, run=launch.run.with_engine(index, self._devices[index]))
        self._launcher.start(place, launch)

    def _watch(self) -> RunStatus:
        # Once the coordinator has answered again, it expects these.
        expected, self._announced = self._announced, {}
        status = self._status = self._next_status()
        self._course.version = status.lead.version
        self._course.total_steps = sum(each.version for each in status.policies.values())
        self._course.has_run |= status.phase in ("running", "finishing")
        for place, incarnation in expected.items():
            self._start(place, incarnation)
        self._note_losses(status)
        self._worked.update(("rollout", index) for index in status.working)
        if status.phase == "starting":
            self._excuse_the_unplaced()
        self._set_target(status)
        if status.phase == "running" and not self._stop_sent:
            self._scale()
        if (processes := self._launcher.processes(status.engines)) != self._listed:
            with contextlib.suppress(OSError):  # A full disk is reported by the role that meets it.
                write_json(self._run_dir.processes, processes)
            self._listed = processes
        self._observer.update(status, bool(self._course.signals))
        return status

    def _next_status(self) -> RunStatus:
        self._link.send(m.Watch())
        # A coordinator that has died or is frozen is a fault of the crew's. One that is only
        # silent may be busy with a large step.
        limit = max(self._plan.recipe.stall_timeout_s, 0 if self._status else _LOADING_S)
        # Polls are counted, not timed, so that a command that was suspended blames nobody.
        for _ in range(int(limit / POLL_S)):
            while self._link.ready(POLL_S):
                match self._link.receive():
                    case m.Report(status):
                        return status
                    case m.Welcome(_, index, incarnation):
                        self._devices[index] = added_devices(self._plan, len(self._devices))
                        self._start(("rollout", index), incarnation)
            self._check(0)
        cause = f"the coordinator did not answer for {limit:g} s (run.stall_timeout_s)"
        raise AttemptFailed(RunError(cause))

    # Faults

    def _note_losses(self, status: RunStatus) -> None:
        for loss in status.losses:
            place = loss.role, loss.index
            if self._launcher.incarnations.get(place) != loss.incarnation:
                continue
            if loss.cause:
                self._replace(place, RunError(f"{loss.role} {loss.index} {loss.cause}"))
                continue
            self._launcher.kill(place)
            self._launcher.release(place)
            if loss.index not in self._draining:  # `tailrace drain` did it.
                self._course.engines = max(1, self._course.engines - 1)
            self._draining.discard(loss.index)

    def _check(self, wait_s: float) -> None:
        course = self._course
        faults = self._launcher.faults(wait_s, self._status.engines if self._status else [])
        for (role, _), error in faults:
            if ROLES[split_role(role)[0]].on_loss == "roll_back":
                raise AttemptFailed(error)
        for place, error in faults:
            self._replace(place, error)
        if (course.signals or course.failure) and not self._stop_sent:
            self._stop_sent = True
            self._link.send(m.Stop())
        if len(course.signals) > 1:
            raise Interrupted(course.signals[0])

    def _replace(self, place: RoleId, error: TailraceError) -> None:
        if place in self._announced:
            return
        self._launcher.kill(place)
        course, incarnation, who = self._course, new_incarnation(), f"{place[0]} {place[1]}"
        self._link.send(m.Replace(*place, incarnation))
        worked = place in self._worked or place[0] != "rollout"
        self._worked.discard(place)
        if course.signals:
            return
        course.failure = course.failure or course.judge(who, error, worked)
        if not course.failure:
            self._announced[place] = incarnation
            restart = Restart(who, str(error), course.version)
            with contextlib.suppress(OSError):
                append_lines(self._run_dir.restarts, [restart])
            self._observer.restarted(restart)

    def _excuse_the_unplaced(self) -> None:
        """A cluster that has shrunk may have room for only some of the engines."""
        late = [index for role, index in self._launcher.unplaced() if role == "rollout"]
        for index in late if len(late) < len(self._plan.engines) else []:
            self._link.send(m.StartWithout(index))

    # The number of engines

    def _set_target(self, status: RunStatus) -> None:
        course = self._course
        wanted, why = status.wanted_engines, "as asked"
        if wanted is None and status.phase == "running":
            wanted, why = self._autoscaler.decide(time.monotonic(), status.lead, course.engines)
        if wanted and (wanted := min(wanted, self._plan.placement.max_engines)) != course.engines:
            course.engines = wanted
            self._observer.scaled(wanted, why)

    def _scale(self) -> None:
        """One engine nearer to the number that is wanted."""
        places = [*self._launcher.incarnations, *self._announced]
        present = {index for role, index in places if role == "rollout"}
        staying = present - self._draining
        if len(staying) > self._course.engines:
            self._draining.add(max(staying))
        elif len(staying) < self._course.engines:
            if vacant := self._devices.keys() - present:
                place, incarnation = ("rollout", min(vacant)), new_incarnation()
                self._announced[place] = incarnation
                self._link.send(m.Replace(*place, incarnation))
            elif len(self._devices) < self._plan.placement.max_engines:
                self._link.send(m.Join())
        # Again and again, since one that has not arrived yet cannot be drained.
        for index in self._draining:
            self._link.send(m.GetWorkerState(index, drain=True))


def _role_ids(run: RunPlan) -> list[RoleId]:
    """Every process that a run starts with, the coordinator first."""
    return [
        (role_of(name, plan.policy), index)
        for name, role in ROLES.items()
        for plan in (run.trained if role.per_policy else [run.lead])
        for index in range(role.count(plan))
    ]


def supervise(
    launcher: Launcher, launch: Launch, signals: list[int], observer: Observer, again: str
) -> None:
    """Returns when the run is done, or a signal has stopped it.

    After a signal or a lasting fault the trainer writes a checkpoint if it can; then the fault is
    raised. A second Ctrl-C raises Interrupted at once. `again` says in words how to resume.
    """
    run_dir, course = RunDir(launch.run_dir), SupervisorState(launch.plan, signals)
    while True:
        try:
            return RunAttempt(launcher, launch, course, observer).run()
        except AttemptFailed as collapse:
            (error,) = collapse.args
        if signals and not course.failure:
            remains = _with_remains(error, run_dir, course.version, again)
            raise StopError(f"the stop failed: {remains}")
        if failure := course.failure or course.judge("all", error):
            raise _with_remains(failure, run_dir, course.version, again)
        folder, restart = roll_back(run_dir, str(error), observer.warn)
        observer.restarted(restart)
        launch = replace(launch, checkpoint=folder and str(folder))


def _with_remains(
    failure: TailraceError, run_dir: RunDir, version: int, again: str
) -> TailraceError:
    if not checkpoints(run_dir) or (isinstance(failure, InputError) and not version):
        return failure
    # Whatever the cause, it was no longer the start that failed.
    saved = run_dir.export(version)
    weights = f"the weights so far are in {saved}, and " if version and saved.exists() else ""
    return RunError(f"{failure}; {weights}{again} resumes from the last checkpoint")
