"""The local launcher: every role is a process on this machine."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from tailrace.cluster.launch.crew import Crew, Fault, Place, place_of
from tailrace.cluster.launch.forks import Forks, exit_error
from tailrace.cluster.launch.forkserver import Exited
from tailrace.core.errors import KilledError, RunError
from tailrace.core.metrics import RoleProcess
from tailrace.core.plan import Launch
from tailrace.core.records import split_role
from tailrace.core.rundir import RunDir

KILL_S = 60.0
_CONSEQUENCES_S, _CAUSE_S = 0.2, 2.0


class LocalCrew(Crew):
    def __init__(self, forks: Forks) -> None:
        self.lives = {}
        self._forks = forks
        self._processes: dict[Place, RoleProcess] = {}
        self._logs: dict[Place, Path] = {}
        self._exits: list[Exited] = []
        self._stopped_s: dict[int, float] = {}
        self._looked_at = time.monotonic()

    def start(self, place: Place, launch: Launch) -> None:
        self._logs[place] = RunDir(launch.run_dir).log(split_role(place[0])[0], place[1])
        self._frozen_s = launch.plan.recipe.cluster.heartbeat_timeout_s
        self._processes[place] = self._forks.start(*place, launch, self._logs[place])
        self.lives[place] = launch.life

    def kill(self, *places: Place) -> None:
        pids = {self._forget(place).pid for place in places if place in self.lives}
        for pid in pids - {each.pid for each in self._exits}:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
        deadline = time.monotonic() + KILL_S
        while left := pids - {each.pid for each in self._exits}:
            if time.monotonic() > deadline:
                raise RunError(f"process {min(left)} has outlived SIGKILL by {KILL_S:g} s")
            self._exits += self._forks.exits(0.1)
        self._exits = [each for each in self._exits if each.pid not in pids]

    def faults(self, wait_s: float, engines: list[RoleProcess]) -> list[Fault]:
        self._exits += self._forks.exits(0 if self._exits else wait_s)
        if self._exits:
            time.sleep(_CONSEQUENCES_S)
            # A worker whose engine has died first sends its last tokens, so it may end after the
            # sender that its loss has broken.
            lacks_cause = all(_consequence(each) == 2 for each in self._exits)
            self._exits += self._forks.exits(_CAUSE_S * lacks_cause)
        exits, self._exits = sorted(self._exits, key=_consequence), []
        faults = []
        for each in exits:
            self._forget(place := (each.role, each.index))
            faults.append((place, exit_error(each, self._logs[place])))
        return faults + list(self._frozen(engines))

    def processes(self, engines: list[RoleProcess]) -> list[RoleProcess]:
        own = (each for each in engines if ("rollout", each.index) in self.lives)
        return [*self._processes.values(), *own]

    def release(self, place: Place) -> None:
        pass  # The run keeps its GPUs, for the next engine that it adds.

    def close(self) -> None:
        self._forks.close()

    def _forget(self, place: Place) -> RoleProcess:
        del self.lives[place]
        return self._processes.pop(place)

    def _frozen(self, engines: list[RoleProcess]) -> Iterator[Fault]:
        """Those that a signal or a debugger holds. The coordinator notices other hangs."""
        # A long gap between two looks is a suspension of the whole job, for which none is to blame.
        passed_s, self._looked_at = min(time.monotonic() - self._looked_at, 1.0), time.monotonic()
        stopped = [each for each in self.processes(engines) if _is_stopped(each.pid)]
        self._stopped_s = {e.pid: self._stopped_s.get(e.pid, -passed_s) + passed_s for e in stopped}
        for each in stopped:
            if self._stopped_s[each.pid] > self._frozen_s:
                cause = f"was frozen for {self._frozen_s:g} s (cluster.heartbeat_timeout_s)"
                yield place_of(each), KilledError(f"{each.role} {each.index} {cause}")


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.NoSuchProcess:
        return False


def _consequence(exited: Exited) -> int:
    """Low for a likely cause, high for what follows from another role's end."""
    if not exited.output:
        return 0
    return 2 if split_role(exited.role)[0] == "sender" else 1
