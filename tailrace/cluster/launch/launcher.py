"""The `Launcher` interface for starting, watching and killing roles, and its local version."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol, Self, TypeVar

import msgspec
import psutil
from msgspec.structs import replace

from tailrace.cluster.launch.forkserver import END, Exited, Start, Started
from tailrace.cluster.launch.spawn import spawn
from tailrace.core.errors import Failure, KilledError, RunError, TailraceError
from tailrace.core.metrics import RoleProcess
from tailrace.core.plan import Launch
from tailrace.core.processes import Pipe, describe_exit, ended, kill_all, processes_with
from tailrace.core.roles import RoleId
from tailrace.core.rundir import RunDir

T = TypeVar("T")
START_TIMEOUT_S = 600.0
KILL_S = 60.0
_RELATED_EXITS_S, _CAUSE_S = 0.2, 2.0


Fault = tuple[RoleId, TailraceError]


def new_incarnation() -> str:
    """A random tag that tells a process from earlier ones with the same `RoleId`."""
    return secrets.token_hex(4)


class Launcher(Protocol):
    """Runs the processes of a run's roles, on this machine or on a Ray cluster."""

    incarnations: dict[RoleId, str]
    """The incarnation of each role that was started and has not ended."""

    def place_ranks(self) -> Iterator[None]:
        """Finds the ranks a place before each attempt at a run, and yields while it waits."""
        return iter(())

    def start(self, role_id: RoleId, launch: Launch) -> None:
        """Starts a role. In each attempt at a run, the coordinator is started first."""

    def kill(self, *role_ids: RoleId) -> None:
        """Kills these roles and their children, which are gone before a replacement starts."""

    def faults(self, wait_s: float, engines: list[RoleProcess]) -> list[Fault]:
        """The roles that have ended or are frozen, the likeliest cause first."""

    def processes(self, engines: list[RoleProcess]) -> list[RoleProcess]:
        """The running roles, and those of `engines` whose worker is among them."""

    def release(self, role_id: RoleId) -> None:
        """Gives up the devices of a role that was killed and will not be replaced."""
        return  # On one machine, the run keeps its GPUs for the next engine that it adds.

    def unplaced(self) -> list[RoleId]:
        """The roles that have been waiting a long time for room on the cluster."""
        return []

    def close(self) -> None:
        """Kills every role."""


class ForkServer:
    """Starts the fork server and has it run roles. On exit, none of its descendants is left."""

    def __init__(self) -> None:
        self._server, connection, self.scratch, self._log = spawn()
        self.variables: dict[str, str] = {}
        """What is added to the environment of each role that is started from now on."""
        self._exits: list[Exited] = []
        self._pipe: Pipe[Started | Exited] = Pipe(connection, Started | Exited)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, role_id: RoleId, argument: object, log: Path | None) -> RoleProcess:
        start = Start(role_id, msgspec.json.encode(argument), str(log or self._log), self.variables)
        with contextlib.suppress(ConnectionError):
            self._pipe.send(start)
        while self._pipe.ready(START_TIMEOUT_S):
            if started := self._receive():
                return RoleProcess(role_id.name, role_id.index, started.pid, socket.gethostname())
        raise RunError(f"importing torch and transformers took over {START_TIMEOUT_S:g} s")

    def exits(self, timeout_s: float = 0) -> list[Exited]:
        """The roles that have ended since the last call, waiting this long for the first."""
        while self._pipe.ready(0 if self._exits else timeout_s):
            self._receive()
        exits, self._exits = self._exits, []
        return exits

    def run(
        self, job: str, argument: object, kind: type[T], timeout_s: float, log: Path | None = None
    ) -> T:
        """Runs a one-off job, such as the planner, and returns its result."""
        self.start(RoleId(job, 0), argument, log)
        for exited in self.exits(timeout_s):
            if exited.status != 0:
                raise _exit_error(exited, log)
            return msgspec.json.decode(exited.output, type=kind)
        raise RunError(f"the {job} took over {timeout_s:g} s")

    def close(self) -> None:
        if self._server.returncode is None:
            self._server.send_signal(END)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._server.wait(20)
            self._kill_session()
        self._pipe.close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _kill_session(self) -> int:
        # For when the server was itself killed or frozen, and could not clean up.
        kill_all(processes_with(os.getsid, self._server.pid))
        return self._server.wait()

    def _receive(self) -> Started | None:
        try:
            message = self._pipe.receive()
        except EOFError:
            status = self._kill_session()
            output = self._log.read_text(errors="replace").strip() if self._log.exists() else ""
            cause = f": {output.splitlines()[-1]}" if output and status > 0 else ""
            raise RunError(f"the launcher {describe_exit(status)}{cause}") from None
        if isinstance(message, Started):
            return message
        self._exits.append(message)
        return None


class LocalLauncher(Launcher):
    """Runs roles as children of the fork server, and detects those that die or are frozen."""

    def __init__(self, fork_server: ForkServer) -> None:
        self.incarnations = {}
        self._fork_server = fork_server
        self._processes: dict[RoleId, RoleProcess] = {}
        self._logs: dict[RoleId, Path] = {}
        self._exits: list[Exited] = []
        self._stopped_s: dict[int, float] = {}
        self._looked_at = time.monotonic()

    def start(self, role_id: RoleId, launch: Launch) -> None:
        self._logs[role_id] = RunDir(launch.run_dir).log(role_id.role, role_id.index)
        self._frozen_s = launch.plan.recipe.cluster.heartbeat_timeout_s
        self._processes[role_id] = self._fork_server.start(role_id, launch, self._logs[role_id])
        self.incarnations[role_id] = launch.incarnation

    def kill(self, *role_ids: RoleId) -> None:
        pids = {self._forget(role_id).pid for role_id in role_ids if role_id in self.incarnations}
        for pid in pids - {each.pid for each in self._exits}:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
        deadline = time.monotonic() + KILL_S
        while left := pids - {each.pid for each in self._exits}:
            if time.monotonic() > deadline:
                raise RunError(f"process {min(left)} has outlived SIGKILL by {KILL_S:g} s")
            self._exits += self._fork_server.exits(0.1)
        self._exits = [each for each in self._exits if each.pid not in pids]

    def faults(self, wait_s: float, engines: list[RoleProcess]) -> list[Fault]:
        self._exits += self._fork_server.exits(0 if self._exits else wait_s)
        if self._exits:
            time.sleep(_RELATED_EXITS_S)
            # A worker whose engine has died first sends its last tokens, so it may end after the
            # sender that its loss has broken.
            lacks_cause = all(_blame_order(each) == 2 for each in self._exits)
            self._exits += self._fork_server.exits(_CAUSE_S * lacks_cause)
        exits, self._exits = sorted(self._exits, key=_blame_order), []
        for each in exits:
            self._forget(each.role_id)
        faults = [(e.role_id, _exit_error(e, self._logs[e.role_id])) for e in exits]
        return faults + list(self._frozen(engines))

    def processes(self, engines: list[RoleProcess]) -> list[RoleProcess]:
        local = (each for each in engines if RoleId("rollout", each.index) in self.incarnations)
        return [*self._processes.values(), *local]

    def close(self) -> None:
        self._fork_server.close()

    def _forget(self, role_id: RoleId) -> RoleProcess:
        del self.incarnations[role_id]
        return self._processes.pop(role_id)

    def _frozen(self, engines: list[RoleProcess]) -> Iterator[Fault]:
        """Roles stopped too long by a signal or debugger. The coordinator notices other hangs."""
        # A long gap between two calls means that the whole job was suspended; it does not count.
        passed_s, self._looked_at = min(time.monotonic() - self._looked_at, 1.0), time.monotonic()
        stopped = [each for each in self.processes(engines) if _is_stopped(each.pid)]
        self._stopped_s = {e.pid: self._stopped_s.get(e.pid, -passed_s) + passed_s for e in stopped}
        for each in stopped:
            if self._stopped_s[each.pid] > self._frozen_s:
                cause = f"was frozen for {self._frozen_s:g} s (cluster.heartbeat_timeout_s)"
                yield RoleId.of(each), KilledError(f"{each.role} {each.index} {cause}")


def _exit_error(exited: Exited, log: Path | None) -> TailraceError:
    """The error to report for a role that has ended too early."""
    who, where = exited.role_id, f" (see {log})" if log else ""
    if not exited.output or exited.status != 1:
        return ended(exited.status, f"{who} {describe_exit(exited.status)}{where}")
    failure = msgspec.json.decode(exited.output, type=Failure)
    if failure.bad_input:
        return failure.error()
    message = f"{who}: {failure.message}{'' if '(see ' in failure.message else where}"
    return replace(failure, message=message).error()


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.NoSuchProcess:
        return False


def _blame_order(exited: Exited) -> int:
    """A sort key: low for a likely cause, high for a likely result of another role's exit."""
    if not exited.output:
        return 0
    return 2 if exited.role_id.role == "sender" else 1
