"""The supervisor, which keeps a run's roles alive until the run is done or stopped.

A `RunAttempt` starts every role, replaces those that can be replaced, and adds or drains engines.
If it loses the trainer or the coordinator, or the run stalls, `supervise` rolls back to the last
checkpoint and makes another attempt. `RestartPolicy` decides when to give up.
"""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from tailrace.cluster.launch.launcher import ForkServer, Launcher, LocalLauncher, new_incarnation
from tailrace.cluster.resume import roll_back
from tailrace.core import errors
from tailrace.core.checkpoint import checkpoints
from tailrace.core.errors import InputError, RunError, TailraceError
from tailrace.core.metrics import PolicyStatus, Restart, RoleProcess, RunStatus
from tailrace.core.plan import Launch, PolicyPlan, RunPlan
from tailrace.core.processes import Interrupted
from tailrace.core.recipe.config import AutoscaleConfig
from tailrace.core.roles import ROLES, RoleId, role_of, split_role
from tailrace.core.rundir import RunDir, append_lines, write_json
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link, Peer
from tailrace.monitoring.bottleneck import BUSY, Shares
from tailrace.monitoring.monitor import Monitor
from tailrace.planning.placement import added_devices

STARVING = 0.2
"""Engines are added if the trainer waits for rollouts for more than this share of its time."""
FED, ROOM = 0.05, 0.9
"""One is drained if it waits for less than `FED`, and the rest would be less busy than `ROOM`."""
POLL_S = 0.1
_COORDINATOR_START_S = 600.0
"""The least time that the coordinator gets for its first answer, since it loads a checkpoint."""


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


def supervise(
    launcher: Launcher, launch: Launch, signals: list[int], monitor: Monitor, resume_with: str
) -> None:
    """Runs the roles until the run is done, or a signal has stopped it.

    After a signal or a fatal fault the trainer writes a checkpoint if it can; then the fault is
    raised. A second Ctrl-C raises Interrupted at once. `resume_with` names the command to resume.
    """
    run_dir, state = RunDir(launch.run_dir), SupervisorState(launch.plan, signals)
    while True:
        try:
            for _ in launcher.place_ranks():
                if signals:
                    raise Interrupted(signals[0])
        except RunError as lack:
            raise _with_resume_hint(lack, run_dir, 0, resume_with) from None
        try:
            return RunAttempt(launcher, launch, state, monitor).run()
        except AttemptFailed as failed:
            (error,) = failed.args
        if signals and not state.failure:
            error = _with_resume_hint(error, run_dir, state.version, resume_with)
            raise errors.StopError(f"the stop failed: {error}")
        if failure := state.failure or state.judge("all", error):
            raise _with_resume_hint(failure, run_dir, state.version, resume_with)
        folder, restart = roll_back(run_dir, str(error), monitor.warn)
        monitor.restarted(restart)
        launch = replace(launch, checkpoint=folder and str(folder))


@contextlib.contextmanager
def open_launcher(
    fork_server: ForkServer, launch: Launch, monitor: Monitor, queued: bool
) -> Iterator[Launcher]:
    """Gives the recipe's launcher, and on exit kills the roles and removes their temporary files.

    With Ray it first waits for room: without a limit, if the job is `queued` by the daemon.
    """
    run_dir = RunDir(launch.run_dir)
    launcher: Launcher = LocalLauncher(fork_server)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_write_processes, run_dir, [])
        cleanup.callback(shutil.rmtree, run_dir.weights, ignore_errors=True)
        cleanup.callback(launcher.close)
        if launch.plan.recipe.cluster.launcher == "ray":
            from tailrace.cluster.launch.ray import RayLauncher

            launcher = RayLauncher(launcher, launch.run, monitor.warn, monitor.placing)
            cleanup.callback(launcher.close)
            launcher.reserve(queued)
        yield launcher


class AttemptFailed(Exception):
    """Ends a `RunAttempt`. Its argument is the error that caused it."""


class SupervisorState:
    """Supervisor state that survives a rollback: restart counts, signals and the engine target."""

    def __init__(self, plan: PolicyPlan, signals: list[int]) -> None:
        self.signals, self.engines = signals, len(plan.engines)
        self.failure: TailraceError | None = None
        """Once set, the run is asked to stop, and this error is raised when it has."""
        self.version, self.total_steps, self.has_run = 0, 0, False
        self._restarts = RestartPolicy(plan.recipe.cluster.max_restarts)

    def judge(self, who: str, error: TailraceError, worked: bool = True) -> TailraceError | None:
        """The error to end the run with, or None to restart."""
        if not self.has_run and not isinstance(error, errors.KilledError):
            return error  # A restart would only repeat an error at start-up.
        return self._restarts.verdict(who, error, self.total_steps, worked)


class RunAttempt:
    """One start of all the roles: it watches them, replaces lost ones, and scales the engines."""

    def __init__(
        self, launcher: Launcher, launch: Launch, state: SupervisorState, monitor: Monitor
    ) -> None:
        # A new bus, so that no message from an earlier attempt can arrive.
        scratch = tempfile.mkdtemp(prefix="", dir=launch.scratch)
        address = f"ipc://{scratch}/bus"
        self._launch = replace(
            launch, scratch=scratch, address=address, incarnation=new_incarnation()
        )
        self._launcher, self._state, self._monitor = launcher, state, monitor
        self._plan, self._run_dir = launch.plan, RunDir(launch.run_dir)
        self._link = Link(address, Peer("command"))
        self._autoscaler = Autoscaler(launch.plan.recipe.autoscale)
        self._status: RunStatus | None = None
        self._stop_sent = False
        self._listed: list[RoleProcess] = []
        self._announced: dict[RoleId, str] = {}
        """Incarnations that the coordinator was told of, and that start after its next answer."""
        self._worked: set[RoleId] = set()
        self._devices = dict(enumerate(launch.plan.placement.engines))
        """The devices of every engine so far, by index. A drained engine's index is reused."""
        self._draining: set[int] = set()
        self._gone: set[int] = set()
        """The engines that `tailrace join` had brought, and whose loss the user was told of."""
        state.version = state.total_steps = 0

    def run(self) -> None:
        try:
            for role_id in _role_ids(self._launch.run):
                self._start(role_id, self._launch.incarnation)
            while (status := self._poll()).phase not in ("done", "stopped"):
                self._handle_faults(POLL_S)
            if status.phase == "stopped" and (status.failure or self._state.failure):
                raise AttemptFailed(errors.Failure(status.failure, fatal=status.fatal).error())
        except AttemptFailed:
            self._launcher.kill(*self._launcher.incarnations)
            shutil.rmtree(self._launch.scratch, ignore_errors=True)
            raise
        finally:
            self._link.close()

    def _start(self, role_id: RoleId, incarnation: str) -> None:
        (role, policy), index = split_role(role_id.name), role_id.index
        launch = replace(self._launch.of(policy), incarnation=incarnation)
        if role == "rollout":
            launch = replace(launch, run=launch.run.with_engine(index, self._devices[index]))
        self._launcher.start(role_id, launch)

    def _poll(self) -> RunStatus:
        """Gets the coordinator's status, acts on it, and passes it to the monitor."""
        expected, self._announced = self._announced, {}
        status = self._status = self._next_status()
        self._state.version = status.lead.version
        self._state.total_steps = sum(each.version for each in status.policies.values())
        self._state.has_run |= status.phase in ("running", "finishing")
        for role_id, incarnation in expected.items():
            self._start(role_id, incarnation)
        self._note_losses(status)
        self._worked.update(RoleId("rollout", index) for index in status.working)
        if status.phase == "starting":
            self._start_without_unplaced()
        self._set_target(status)
        if status.phase == "running" and not self._stop_sent:
            self._scale()
        if (processes := self._launcher.processes(status.engines)) != self._listed:
            _write_processes(self._run_dir, processes)
            self._listed = processes
        self._monitor.update(status, bool(self._state.signals))
        return status

    def _next_status(self) -> RunStatus:
        self._link.send(m.Watch())
        # The launcher reports a dead or frozen coordinator. One that is only silent may be busy
        # with a large step, so it gets the whole stall timeout.
        limit = max(self._plan.recipe.stall_timeout_s, 0 if self._status else _COORDINATOR_START_S)
        # Polls are counted, not timed, so that time spent suspended does not count.
        for _ in range(int(limit / POLL_S)):
            while self._link.ready(POLL_S):
                match self._link.receive():
                    case m.Report(status):
                        return status
                    case m.Welcome(_, index, incarnation):
                        self._devices[index] = added_devices(self._plan, len(self._devices))
                        self._start(RoleId("rollout", index), incarnation)
            self._handle_faults(0)
        cause = f"the coordinator did not answer for {limit:g} s (run.stall_timeout_s)"
        raise AttemptFailed(RunError(cause))

    def _note_losses(self, status: RunStatus) -> None:
        """Replaces the roles that the coordinator gave up on, and removes drained workers."""
        for loss in status.losses:
            role_id = RoleId(loss.role, loss.index)
            had_joined = loss.role == "rollout" and loss.index not in self._devices
            if had_joined and loss.cause and loss.index not in self._gone:
                self._gone.add(loss.index)
                self._monitor.warn(
                    f"{role_id}, which had joined, {loss.cause}; going on without it"
                )
            if self._launcher.incarnations.get(role_id) != loss.incarnation:
                continue
            if loss.cause:
                self._replace(role_id, RunError(f"{role_id} {loss.cause}"))
                continue
            self._launcher.kill(role_id)
            self._launcher.release(role_id)
            if loss.index not in self._draining:  # Drained by `tailrace drain`.
                self._state.engines = max(1, self._state.engines - 1)
            self._draining.discard(loss.index)

    def _handle_faults(self, wait_s: float) -> None:
        """Deals with roles that have died, and asks the run to stop after a signal or failure."""
        state = self._state
        faults = self._launcher.faults(wait_s, self._status.engines if self._status else [])
        for role_id, error in faults:
            if ROLES[role_id.role].if_it_dies == "roll_back":
                raise AttemptFailed(error)
        for role_id, error in faults:
            self._replace(role_id, error)
        if (state.signals or state.failure) and not self._stop_sent:
            self._stop_sent = True
            self._link.send(m.Stop())
        if len(state.signals) > 1:
            raise Interrupted(state.signals[0])

    def _replace(self, role_id: RoleId, error: TailraceError) -> None:
        if role_id in self._announced:
            return
        self._launcher.kill(role_id)
        state, incarnation, who = self._state, new_incarnation(), str(role_id)
        self._link.send(m.Replace(role_id.name, role_id.index, incarnation))
        worked = role_id in self._worked or role_id.role != "rollout"
        self._worked.discard(role_id)
        if state.signals:
            return
        state.failure = state.failure or state.judge(who, error, worked)
        if not state.failure:
            self._announced[role_id] = incarnation
            restart = Restart(who, str(error), state.version)
            with contextlib.suppress(OSError):
                append_lines(self._run_dir.restarts, [restart])
            self._monitor.restarted(restart)

    def _start_without_unplaced(self) -> None:
        """Lets the run begin without engines that a cluster has no room for, if others fit."""
        late = [each.index for each in self._launcher.unplaced() if each.role == "rollout"]
        for index in late if len(late) < len(self._plan.engines) else []:
            self._link.send(m.StartWithout(index))

    def _set_target(self, status: RunStatus) -> None:
        """Takes the wanted number of engines from `tailrace scale`, or from the autoscaler."""
        state = self._state
        wanted, why = status.wanted_engines, "as asked"
        if wanted is None and status.phase == "running":
            wanted, why = self._autoscaler.decide(time.monotonic(), status.lead, state.engines)
        if wanted and (wanted := min(wanted, self._plan.placement.max_engines)) != state.engines:
            state.engines = wanted
            self._monitor.scaled(wanted, why)

    def _scale(self) -> None:
        """Adds or drains one engine, if their number differs from the target."""
        role_ids = [*self._launcher.incarnations, *self._announced]
        present = {each.index for each in role_ids if each.role == "rollout"}
        staying = present - self._draining
        if len(staying) > self._state.engines:
            self._draining.add(max(staying))
        elif len(staying) < self._state.engines:
            if vacant := self._devices.keys() - present:
                role_id, incarnation = RoleId("rollout", min(vacant)), new_incarnation()
                self._announced[role_id] = incarnation
                self._link.send(m.Replace(role_id.name, role_id.index, incarnation))
            elif len(self._devices) < self._plan.placement.max_engines:
                self._link.send(m.Join())
        # Repeated at each poll, since a worker that is still starting cannot be drained yet.
        for index in self._draining:
            self._link.send(m.GetWorkerState(index, drain=True))


@dataclass(slots=True)
class _Streak:
    first: TailraceError
    version: int
    restarts: int = 0


class RestartPolicy:
    """Allows each role, and the run as a whole, `limit` restarts without progress."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._streaks: dict[str, _Streak] = {}

    def verdict(
        self, who: str, error: TailraceError, version: int, worked: bool = True
    ) -> TailraceError | None:
        """The error to end the run with, or None to restart.

        The count starts again if `who` has `worked` and `version` has risen since its first fault.
        """
        streak = self._streaks.get(who)
        if streak is None or (worked and version > streak.version):
            streak = self._streaks[who] = _Streak(error, version)
        if errors.is_fatal(error) or self._limit == 0:
            return error
        if streak.restarts == self._limit:
            return errors.FatalError(f"{streak.first}; {self._limit} restarts did not help")
        streak.restarts += 1
        return None


def _role_ids(run: RunPlan) -> list[RoleId]:
    """Every process that a run starts with, the coordinator first."""
    return [
        RoleId(role_of(name, plan.policy), index)
        for name, role in ROLES.items()
        for plan in (run.trained if role.per_policy else [run.lead])
        for index in range(role.processes(plan))
    ]


def _write_processes(run_dir: RunDir, processes: list[RoleProcess]) -> None:
    with contextlib.suppress(OSError):  # A full disk is reported by the role that meets it.
        write_json(run_dir.processes, processes)


def _with_resume_hint(
    failure: TailraceError, run_dir: RunDir, version: int, resume_with: str
) -> TailraceError:
    """Adds to an error where the weights so far are, and how to resume, if the run can."""
    if not checkpoints(run_dir) or (isinstance(failure, InputError) and not version):
        return failure
    # The run had begun, so this is a RunError whatever its cause.
    saved = run_dir.export(version)
    weights = f"the weights so far are in {saved}, and " if version and saved.exists() else ""
    return RunError(f"{failure}; {weights}{resume_with} resumes from the last checkpoint")
