"""One start of a run's roles: watching them, and replacing, adding and draining workers."""

import contextlib
import shutil
import tempfile
import time
from typing import Protocol

from msgspec.structs import replace

from tailrace.cluster.autoscaler import Autoscaler
from tailrace.cluster.launch.crew import Crew, Place, new_life
from tailrace.cluster.patience import Patience
from tailrace.cluster.placement import added_devices
from tailrace.cluster.signals import Interrupted
from tailrace.core.errors import Failure, KilledError, RunError, TailraceError
from tailrace.core.metrics import Restart, RoleProcess, Status
from tailrace.core.plan import Launch, Plan
from tailrace.core.records import role_of, split_role
from tailrace.core.rundir import RunDir, append_lines, write_json
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, Peer

POLL_S = 0.1
_LOADING_S = 600.0


class Collapse(Exception):
    """The shift is over, for the error that is its argument."""


class Observer(Protocol):
    def update(self, status: Status, stopping: bool) -> None:
        """`stopping` says that a signal has come."""

    def restarted(self, restart: Restart) -> None: ...

    def scaled(self, engines: int, why: str) -> None: ...

    def warn(self, text: str) -> None: ...


class Course:
    """What outlasts a shift."""

    def __init__(self, plan: Plan, signals: list[int]) -> None:
        self.signals, self.engines = signals, len(plan.engines)
        self.failure: TailraceError | None = None
        self.version, self.has_run = 0, False
        self.other_versions = 0
        """The sum of the further policies'."""
        self._patience = Patience(plan.recipe.cluster.max_restarts)

    def judge(self, who: str, error: TailraceError, worked: bool = True) -> TailraceError | None:
        """The error to end the run with, or None to restart."""
        if not self.has_run and not isinstance(error, KilledError):
            return error  # What cannot start once will not start again.
        return self._patience.verdict(who, error, self.version + self.other_versions, worked)


class Shift:
    def __init__(self, crew: Crew, launch: Launch, course: Course, observer: Observer) -> None:
        # A bus of its own, so that nothing from an earlier shift can be heard.
        scratch = tempfile.mkdtemp(prefix="", dir=launch.scratch)
        address = f"ipc://{scratch}/bus"
        self._launch = replace(launch, scratch=scratch, address=address, life=new_life())
        self._crew, self._course, self._observer = crew, course, observer
        self._plan, self._run_dir = launch.plan, RunDir(launch.run_dir)
        self._link = Link(address, Peer("command"))
        self._autoscaler = Autoscaler(launch.plan.recipe.autoscale)
        self._status: Status | None = None
        self._stop_sent = False
        self._listed: list[RoleProcess] = []
        self._announced: dict[Place, str] = {}
        """The lives that are to start once the coordinator expects them."""
        self._worked: set[Place] = set()
        self._devices = dict(enumerate(launch.plan.placement.engines))
        """Of every engine that the shift has had. A drained one's index is used again."""
        self._draining: set[int] = set()
        course.version = course.other_versions = 0

    def run(self) -> None:
        try:
            for place in _places(self._plan):
                self._start(place, self._launch.life)
            while (status := self._watch()).phase not in ("done", "stopped"):
                self._check(POLL_S)
            if status.phase == "stopped" and (status.failure or self._course.failure):
                raise Collapse(Failure(status.failure, lasting=status.lasting).error())
        except Collapse:
            self._crew.kill(*self._crew.lives)
            shutil.rmtree(self._launch.scratch, ignore_errors=True)
            raise
        finally:
            self._link.close()

    def _start(self, place: Place, life: str) -> None:
        (role, policy), index = split_role(place[0]), place[1]
        launch = replace(self._launch.of(policy), life=life)
        if role == "rollout":
            launch = replace(launch, plan=self._plan.with_engine(index, self._devices[index]))
        self._crew.start(place, launch)

    def _watch(self) -> Status:
        # Once the coordinator has answered again, it expects these.
        expected, self._announced = self._announced, {}
        status = self._status = self._next_status()
        self._course.version = status.version
        self._course.other_versions = sum(each.version for each in status.others.values())
        self._course.has_run |= status.phase in ("running", "finishing")
        for place, life in expected.items():
            self._start(place, life)
        self._note_losses(status)
        self._worked.update(("rollout", index) for index in status.working)
        if status.phase == "starting":
            self._excuse_the_unplaced()
        self._set_target(status)
        if status.phase == "running" and not self._stop_sent:
            self._scale()
        if (processes := self._crew.processes(status.engines)) != self._listed:
            with contextlib.suppress(OSError):  # A full disk is reported by the role that meets it.
                write_json(self._run_dir.processes, processes)
            self._listed = processes
        self._observer.update(status, bool(self._course.signals))
        return status

    def _next_status(self) -> Status:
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
                    case m.Welcome(_, index, life):
                        self._devices[index] = added_devices(self._plan, len(self._devices))
                        self._start(("rollout", index), life)
            self._check(0)
        cause = f"the coordinator did not answer for {limit:g} s (run.stall_timeout_s)"
        raise Collapse(RunError(cause))

    # Faults

    def _note_losses(self, status: Status) -> None:
        for loss in status.losses:
            place = loss.role, loss.index
            if self._crew.lives.get(place) != loss.life:
                continue
            if loss.cause:
                self._replace(place, RunError(f"{loss.role} {loss.index} {loss.cause}"))
                continue
            self._crew.kill(place)
            self._crew.release(place)
            if loss.index not in self._draining:  # `tailrace drain` did it.
                self._course.engines = max(1, self._course.engines - 1)
            self._draining.discard(loss.index)

    def _check(self, wait_s: float) -> None:
        course = self._course
        faults = self._crew.faults(wait_s, self._status.engines if self._status else [])
        for (role, _), error in faults:
            if split_role(role)[0] in ("trainer", "coordinator"):
                raise Collapse(error)
        for place, error in faults:
            self._replace(place, error)
        if (course.signals or course.failure) and not self._stop_sent:
            self._stop_sent = True
            self._link.send(m.Stop())
        if len(course.signals) > 1:
            raise Interrupted(course.signals[0])

    def _replace(self, place: Place, error: TailraceError) -> None:
        if place in self._announced:
            return
        self._crew.kill(place)
        course, life, who = self._course, new_life(), f"{place[0]} {place[1]}"
        self._link.send(m.Replace(*place, life))
        worked = place in self._worked or place[0] != "rollout"
        self._worked.discard(place)
        if course.signals:
            return
        course.failure = course.failure or course.judge(who, error, worked)
        if not course.failure:
            self._announced[place] = life
            restart = Restart(who, str(error), course.version)
            with contextlib.suppress(OSError):
                append_lines(self._run_dir.restarts, [restart])
            self._observer.restarted(restart)

    def _excuse_the_unplaced(self) -> None:
        """A cluster that has shrunk may have room for only some of the engines."""
        late = [index for role, index in self._crew.unplaced() if role == "rollout"]
        for index in late if len(late) < len(self._plan.engines) else []:
            self._link.send(m.Excuse(index))

    # The number of engines

    def _set_target(self, status: Status) -> None:
        course = self._course
        wanted, why = status.wanted_engines, "as asked"
        if wanted is None and status.phase == "running":
            wanted, why = self._autoscaler.decide(time.monotonic(), status, course.engines)
        if wanted and (wanted := min(wanted, self._plan.placement.max_engines)) != course.engines:
            course.engines = wanted
            self._observer.scaled(wanted, why)

    def _scale(self) -> None:
        """One engine nearer to the number that is wanted."""
        places = [*self._crew.lives, *self._announced]
        present = {index for role, index in places if role == "rollout"}
        staying = present - self._draining
        if len(staying) > self._course.engines:
            self._draining.add(max(staying))
        elif len(staying) < self._course.engines:
            if vacant := self._devices.keys() - present:
                place, life = ("rollout", min(vacant)), new_life()
                self._announced[place] = life
                self._link.send(m.Replace(*place, life))
            elif len(self._devices) < self._plan.placement.max_engines:
                self._link.send(m.Join())
        # Again and again, since one that has not arrived yet cannot be drained.
        for index in self._draining:
            self._link.send(m.Inquire(index, drain=True))


def _places(plan: Plan) -> list[Place]:
    counts = {"coordinator": 1}
    for each in plan.trained:
        recipe = each.recipe
        own = {
            "trainer": recipe.train.ranks,
            "reference": int(recipe.algorithm.kl_coef > 0),
            "sender": 1,
        }
        counts |= {role_of(role, each.policy): count for role, count in own.items()}
    counts |= {"classifier": int(bool(plan.recipe.reward.models())), "rollout": len(plan.engines)}
    return [(role, index) for role, count in counts.items() for index in range(count)]
