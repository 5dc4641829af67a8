"""The fork server: the parent process of all roles on one machine.

It imports torch and transformers once and forks each role, so the roles start together and share
that memory. When the command ends, in whatever way, it kills all its descendants.
"""

import contextlib
import gc
import os
import shutil
import signal
import socket
import sys
import traceback
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from tailrace.cluster.launch.imports import import_transformers
from tailrace.core import processes
from tailrace.core.errors import Failure, explained
from tailrace.core.plan import Launch, ModelPlan, PlanRequest, Rescoring
from tailrace.core.roles import ROLES, RoleId, stage_roles
from tailrace.core.sources import pin
from tailrace.dataflow.stages import run_stage

END = signal.SIGRTMIN
"""The signal that tells the server that the command is over. No scheduler sends this one."""
_ONE_OFF_JOBS = {
    "planner": (PlanRequest, "tailrace.planning.planner:make_plan"),
    "merger": (ModelPlan, "tailrace.planning.merging:merge_adapter"),
    "evaluator": (Launch, "tailrace.rollout.offline:evaluate"),
    "rescorer": (Rescoring, "tailrace.rollout.offline:rescore"),
}


class Start(Struct, frozen=True):
    role_id: RoleId
    argument: bytes
    log: str
    variables: dict[str, str]


class Started(Struct, frozen=True, tag=True):
    pid: int


class Exited(Struct, frozen=True, tag=True):
    role_id: RoleId
    pid: int
    status: int
    output: bytes
    """In JSON: the role's result if the status is 0, else its `Failure`; empty if it was killed."""


def load_entries() -> dict[str, tuple[type, Any]]:
    """Imports the function of each role and one-off job, and gives it with its argument's type."""
    named = {name: (Launch, role.entry) for name, role in ROLES.items()} | _ONE_OFF_JOBS
    entries = {name: (kind, resolve_name(entry)) for name, (kind, entry) in named.items()}
    return entries | {n: (Launch, partial(run_stage, n, entries[n][1])) for n in stage_roles()}


class _Server:
    """Forks a child for each `Start` from the command, and reports when it has exited."""

    def __init__(self, pipe: processes.Pipe[Start], scratch: Path) -> None:
        self._pipe, self._scratch = pipe, scratch
        self._children: dict[int, Start] = {}

    def serve(self) -> None:
        # Collecting would slow the imports, and later copy every page that it visits.
        gc.disable()
        import_transformers()
        self._roles = load_entries()
        gc.freeze()
        gc.enable()
        while True:
            if self._pipe.ready(timeout_s=0.02):
                self._fork(self._pipe.receive())
            self._reap()

    def _fork(self, start: Start) -> None:
        parent = os.getpid()
        if pid := os.fork():
            self._children[pid] = start
            self._pipe.send(Started(pid))
            return
        status = 1
        try:
            signal.signal(END, signal.SIG_DFL)
            processes.outlast_stop_signals()
            os.setpgid(0, 0)
            processes.die_with_parent(parent)
            self._pipe.close()
            status = self._run(start)
        finally:
            os._exit(status)

    def _run(self, start: Start) -> int:
        role, output, status = start.role_id.role, None, 0
        try:
            log = os.open(start.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.close(log)
            os.environ.update(start.variables)
            processes.name_process(start.role_id.name)
            processes.allow_fork()
            kind, function = self._roles[role]
            argument: Any = msgspec.json.decode(start.argument, type=kind)
            if isinstance(argument, Launch) and argument.sources:
                pin(argument.sources, self._scratch)
            output = function(argument, start.role_id.index)
        except Exception as error:  # The command reports it in one line; the log has the rest.
            with contextlib.suppress(OSError):  # The disk may be full.
                traceback.print_exc()
            remedy = ROLES[role].if_out_of_memory if role in ROLES else ""
            output, status = Failure.of(explained(error, role, remedy)), 1
        self._output(os.getpid()).write_bytes(msgspec.json.encode(output))
        return status

    def _output(self, pid: int) -> Path:
        return self._scratch / f"{pid}.json"

    def _reap(self) -> None:
        while self._children:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            if start := self._children.pop(pid, None):
                # Its children must free their devices before a replacement needs them.
                processes.kill_all(processes.processes_with(os.getpgid, pid))
                output = self._output(pid).read_bytes() if self._output(pid).exists() else b""
                self._output(pid).unlink(missing_ok=True)
                code = os.waitstatus_to_exitcode(status)
                self._pipe.send(Exited(start.role_id, pid, code, output))


def _end_everything(scratch: Path, status: int) -> NoReturn:
    signal.signal(END, signal.SIG_IGN)
    # Repeated, since a process may start another just before it is killed.
    while processes.kill_descendants(os.getpid()):
        with contextlib.suppress(ChildProcessError):
            os.wait()
    if status == 0:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(status)


def main() -> None:
    descriptor, parent, scratch = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    signal.signal(END, lambda *_: _end_everything(scratch, 0))
    processes.die_with_parent(parent, by=END)
    processes.outlast_stop_signals()
    processes.allow_many_files()
    processes.adopt_orphans()
    try:
        _Server(processes.Pipe(socket.socket(fileno=descriptor), Start), scratch).serve()
    except (EOFError, ConnectionError):
        _end_everything(scratch, 0)
    except Exception:  # The launcher reads the log, and then removes the folder.
        traceback.print_exc()
        _end_everything(scratch, 1)


if __name__ == "__main__":
    main()
