"""Watching a run from its start to its end, and restarting what fails.

A worker, the sender or the reference is replaced while the run goes on. Without the trainer or the
coordinator, or after a stall, every role starts again from the last checkpoint.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Callable

from msgspec.structs import replace

from tailrace.cluster.crew import Crew, Place, new_life
from tailrace.cluster.local import LocalLauncher
from tailrace.cluster.patience import Patience
from tailrace.cluster.rollback import roll_back
from tailrace.cluster.signals import Interrupted, catching_signals
from tailrace.core.checkpoint import checkpoints
from tailrace.core.errors import Failure, InputError, RunError, TailraceError
from tailrace.core.metrics import Restart, RoleProcess, Status
from tailrace.core.plan import Launch
from tailrace.core.rundir import RunDir, append_lines, write_json
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, Peer

POLL_S = 0.1
_LOADING_S = 600.0


class _Collapse(Exception):
    """This start of the run is over, for the error that is its argument."""


class Supervisor:
    def __init__(
        self,
        launcher: LocalLauncher,
        launch: Launch,
        on_status: Callable[[Status, bool], None],
        on_restart: Callable[[Restart], None],
        warn: Callable[[str], None],
    ) -> None:
        """`on_status` is also told whether a signal is stopping the run."""
        self._launcher, self._launch, self._run_dir = launcher, launch, RunDir(launch.run_dir)
        self._on_status, self._on_restart, self._warn = on_status, on_restart, warn
        self._patience = Patience(launch.plan.recipe.cluster.max_restarts)
        self._listed: list[RoleProcess] = []
        self._status: Status | None = None
        self._failure: TailraceError | None = None
        self._has_run = False
        self.signals: list[int] = []

    def run(self) -> Status:
        """Returns the last status of a run that is done, or that a signal has stopped.

        After a signal or a lasting fault the trainer writes a checkpoint if it can; then the fault
        is raised. A second signal raises Interrupted at once.
        """
        launch = self._launch
        with catching_signals() as self.signals:
            while True:
                try:
                    return self._run_once(launch)
                except _Collapse as collapse:
                    (error,) = collapse.args
                if failure := self._failure or self._judge("all", error):
                    raise self._with_remains(failure)
                if self.signals:
                    raise Interrupted(self.signals[0])
                folder, restart = roll_back(self._run_dir, str(error), self._warn)
                self._on_restart(restart)
                launch = replace(launch, checkpoint=folder and str(folder))

    def _run_once(self, launch: Launch) -> Status:
        # A bus of its own, so that nothing from an earlier start can be heard.
        scratch = tempfile.mkdtemp(prefix="", dir=launch.scratch)
        launch = replace(launch, scratch=scratch, address=f"ipc://{scratch}/bus", life=new_life())
        self._crew, self._link = Crew(self._launcher, launch), Link(launch.address, Peer("command"))
        self._status, self._stop_sent = None, False
        self._replacements: dict[Place, str] = {}
        self._worked: set[Place] = set()
        try:
            for place in _places(launch):
                self._crew.start(place, launch.life)
            return self._watch()
        except _Collapse:
            self._crew.kill(*self._crew.processes)
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        finally:
            self._link.close()

    def _watch(self) -> Status:
        while True:
            # Once the coordinator has answered again, it expects these.
            expected, self._replacements = self._replacements, {}
            status = self._status = self._next_status()
            self._has_run |= status.phase in ("running", "finishing")
            for place, life in expected.items():
                self._crew.start(place, life)
            self._note(status)
            if status.phase == "done":
                return status
            if status.phase == "stopped":
                if status.failure or self._failure:
                    error = Failure(status.failure, lasting=status.lasting).error()
                    raise _Collapse(error)
                return status
            self._check(POLL_S)

    def _note(self, status: Status) -> None:
        for loss in status.losses:
            place = loss.role, loss.index
            if place in self._crew.processes and self._crew.lives[place] == loss.life:
                if loss.cause:
                    self._replace(place, RunError(f"{loss.role} {loss.index} {loss.cause}"))
                else:
                    self._crew.kill(place)
        self._worked.update(("rollout", index) for index in status.working)
        processes = [*self._crew.processes.values(), *self._engines()]
        if processes != self._listed:
            with contextlib.suppress(OSError):  # A full disk is reported by the role that meets it.
                write_json(self._run_dir.processes, processes)
            self._listed = processes
        self._on_status(status, bool(self.signals))

    def _engines(self) -> list[RoleProcess]:
        listed = self._status.engines if self._status else []
        return [each for each in listed if ("rollout", each.index) in self._crew.processes]

    def _next_status(self) -> Status:
        self._link.send(m.Watch())
        limit = self._launch.plan.recipe.cluster.heartbeat_timeout_s if self._status else _LOADING_S
        # Polls are counted, not timed, so that a command that was suspended blames nobody.
        for _ in range(int(limit / POLL_S)):
            if self._link.ready(POLL_S):
                report = self._link.receive()
                assert isinstance(report, m.Report)
                return report.status
            self._check(0)
        raise _Collapse(
            RunError(
                f"the coordinator did not answer for {limit:g} s (cluster.heartbeat_timeout_s)"
            )
        )

    def _check(self, wait_s: float) -> None:
        faults = self._crew.faults(wait_s, self._engines())
        for (role, _), error in faults:
            if role in ("trainer", "coordinator"):
                raise _Collapse(error)
        for place, error in faults:
            self._replace(place, error)
        if (self.signals or self._failure) and not self._stop_sent:
            self._stop_sent = True
            self._link.send(m.Stop())
        if len(self.signals) > 1:
            raise Interrupted(self.signals[0])

    def _replace(self, place: Place, error: TailraceError) -> None:
        if place in self._replacements:
            return
        self._crew.kill(place)
        life, who = new_life(), f"{place[0]} {place[1]}"
        self._link.send(m.Replace(*place, life))
        worked = place in self._worked or place[0] != "rollout"
        self._worked.discard(place)
        self._failure = self._failure or self._judge(who, error, worked)
        if not self._failure and not self.signals:
            self._replacements[place] = life
            restart = Restart(who, str(error), self._status.version if self._status else 0)
            with contextlib.suppress(OSError):
                append_lines(self._run_dir.restarts, [restart])
            self._on_restart(restart)

    def _judge(self, who: str, error: TailraceError, worked: bool = True) -> TailraceError | None:
        if not self._has_run and not any(word in str(error) for word in ("SIGKILL", "frozen")):
            return error  # What cannot start once will not start again.
        version = self._status.version if self._status else 0
        return self._patience.verdict(who, error, version, worked)

    def _with_remains(self, failure: TailraceError) -> TailraceError:
        version = self._status.version if self._status else 0
        if not checkpoints(self._run_dir) or (isinstance(failure, InputError) and not version):
            return failure
        # Whatever the cause, it was no longer the start that failed.
        saved = self._run_dir.export(version)
        weights = f"the weights so far are in {saved}, and " if version and saved.exists() else ""
        return RunError(f"{failure}; {weights}the same command resumes from the last checkpoint")


def _places(launch: Launch) -> list[Place]:
    plan = launch.plan
    counts = {
        "coordinator": 1,
        "trainer": plan.recipe.train.ranks,
        "reference": int(plan.recipe.algorithm.kl_coef > 0),
        "sender": 1,
        "rollout": len(plan.engines),
    }
    return [(role, index) for role, count in counts.items() for index in range(count)]
