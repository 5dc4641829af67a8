"""The processes of one start of a run: starting, watching and killing them."""

import contextlib
import secrets
import time
from collections.abc import Iterator

import psutil
from msgspec.structs import replace

from tailrace.cluster.forkserver import Exited
from tailrace.cluster.local import LocalLauncher, exit_error
from tailrace.core.errors import RunError, TailraceError
from tailrace.core.metrics import RoleProcess
from tailrace.core.plan import Launch
from tailrace.core.rundir import RunDir

Place = tuple[str, int]
"""A role and its index."""

_CONSEQUENCES_S = 0.2
_KILL_S = 60.0


def new_life() -> str:
    return secrets.token_hex(4)


class Crew:
    def __init__(self, launcher: LocalLauncher, launch: Launch) -> None:
        self.processes: dict[Place, RoleProcess] = {}
        self.lives: dict[Place, str] = {}
        self._launcher, self._launch, self._run_dir = launcher, launch, RunDir(launch.run_dir)
        self._exits: list[Exited] = []
        self._stopped_since: dict[int, float] = {}

    def start(self, place: Place, life: str) -> None:
        launch, log = replace(self._launch, life=life), self._run_dir.log(*place)
        self.processes[place] = self._launcher.start(*place, launch, log)
        self.lives[place] = life

    def kill(self, *places: Place) -> None:
        """Returns when they, and all that they started, are gone."""
        pids = {self.processes.pop(place).pid for place in places if place in self.processes}
        for pid in pids - {each.pid for each in self._exits}:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
        deadline = time.monotonic() + _KILL_S
        while left := pids - {each.pid for each in self._exits}:
            if time.monotonic() > deadline:
                raise RunError(f"process {min(left)} has outlived SIGKILL by {_KILL_S:g} s")
            self._exits += self._launcher.exits(0.1)
        self._exits = [each for each in self._exits if each.pid not in pids]

    def faults(
        self, wait_s: float, engines: list[RoleProcess]
    ) -> list[tuple[Place, TailraceError]]:
        """The roles that have ended or are frozen, the likeliest cause first."""
        self._exits += self._launcher.exits(0 if self._exits else wait_s)
        if self._exits:
            time.sleep(_CONSEQUENCES_S)
            self._exits += self._launcher.exits()
        exits, self._exits = sorted(self._exits, key=_consequence), []
        faults = []
        for each in exits:
            del self.processes[place := (each.role, each.index)]
            faults.append((place, exit_error(each, self._run_dir.log(*place))))
        return faults + list(self._frozen(engines))

    def _frozen(self, engines: list[RoleProcess]) -> Iterator[tuple[Place, TailraceError]]:
        """Those that a signal or a debugger holds. The coordinator notices other hangs."""
        limit, now = self._launch.plan.recipe.cluster.heartbeat_timeout_s, time.monotonic()
        stopped = [each for each in [*self.processes.values(), *engines] if _is_stopped(each.pid)]
        self._stopped_since = {each.pid: self._stopped_since.get(each.pid, now) for each in stopped}
        for each in stopped:
            if now - self._stopped_since[each.pid] > limit:
                cause = f"was frozen for {limit:g} s (cluster.heartbeat_timeout_s)"
                place = ("rollout" if each.role == "engine" else each.role), each.index
                yield place, RunError(f"{each.role} {each.index} {cause}")


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.NoSuchProcess:
        return False


def _consequence(exited: Exited) -> int:
    """Low for a likely cause, high for what follows from another role's end."""
    if not exited.output:
        return 0
    return 2 if exited.role == "sender" else 1
