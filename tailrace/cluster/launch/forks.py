"""Starting roles on this machine, through a fork server."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Self, TypeVar

import msgspec
from msgspec.structs import replace

from tailrace.cluster.launch.forkserver import END, Exited, Start, Started
from tailrace.core.errors import Failure, RunError, TailraceError
from tailrace.core.metrics import RoleProcess
from tailrace.core.pipes import Pipe
from tailrace.core.processes import describe_exit, ended, kill_all, processes_with

T = TypeVar("T")
START_TIMEOUT_S = 600.0
_MAX_SOCKET_FOLDER = 30

# The user's own settings win.
ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    # Nothing may start threads or CUDA before the fork.
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    # Both ends of a broadcast must agree on it, and SGLang turns it off.
    "NCCL_CUMEM_ENABLE": "0",
    # Roles share cores, so a thread without work must sleep, not spin.
    "OMP_WAIT_POLICY": "PASSIVE",
    # Each step frees and allocates the same tensors: keep their memory, in large pages.
    "GLIBC_TUNABLES": (
        "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=268435456"
        ":glibc.malloc.trim_threshold=2147483648"
    ),
}


class Forks:
    """A context manager: no process that it started, or that those did, is left at its end."""

    def __init__(self) -> None:
        # A socket's path has about 100 bytes at most. Only the user can enter the folder.
        parent = None if len(tempfile.gettempdir().encode()) < _MAX_SOCKET_FOLDER else "/tmp"
        self.scratch = Path(tempfile.mkdtemp(prefix="tailrace-", dir=parent))
        self._log = self.scratch / "log"
        self._exits: list[Exited] = []
        ours, theirs = socket.socketpair()
        self._pipe: Pipe[Started | Exited] = Pipe(ours, Started | Exited)
        arguments = [str(theirs.fileno()), str(os.getpid()), str(self.scratch)]
        with theirs, self._log.open("ab") as log:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", "tailrace.cluster.launch.forkserver", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=ENVIRONMENT | os.environ,
                # Out of the terminal's reach: Ctrl-C is for the command to handle.
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, role: str, index: int, argument: object, log: Path | None) -> RoleProcess:
        with contextlib.suppress(ConnectionError):
            self._pipe.send(
                Start(role, index, msgspec.json.encode(argument), str(log or self._log))
            )
        while self._pipe.ready(START_TIMEOUT_S):
            if started := self._receive():
                return RoleProcess(role, index, started.pid, socket.gethostname())
        raise RunError(f"importing torch and transformers took over {START_TIMEOUT_S:g} s")

    def exits(self, timeout_s: float = 0) -> list[Exited]:
        """The roles that have ended since the last call, waiting this long for the first."""
        while self._pipe.ready(0 if self._exits else timeout_s):
            self._receive()
        exits, self._exits = self._exits, []
        return exits

    def run(
        self, role: str, argument: object, kind: type[T], timeout_s: float, log: Path | None = None
    ) -> T | None:
        """The result of a role that runs alone; None if it takes too long."""
        self.start(role, 0, argument, log)
        for exited in self.exits(timeout_s):
            if exited.status != 0:
                raise exit_error(exited, log)
            return msgspec.json.decode(exited.output, type=kind)
        return None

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
            said = self._log.read_text(errors="replace").strip() if self._log.exists() else ""
            cause = f": {said.splitlines()[-1]}" if said and status > 0 else ""
            raise RunError(f"the launcher {describe_exit(status)}{cause}") from None
        if isinstance(message, Started):
            return message
        self._exits.append(message)
        return None


def exit_error(exited: Exited, log: Path | None = None) -> TailraceError:
    """What to tell the user of a role that has ended before its time."""
    who = f"{exited.role} {exited.index}"
    where = f" (see {log})" if log else ""
    if not exited.output or exited.status != 1:
        return ended(exited.status, f"{who} {describe_exit(exited.status)}{where}")
    failure = msgspec.json.decode(exited.output, type=Failure)
    if failure.bad_input:
        return failure.error()
    message = f"{who}: {failure.message}{'' if '(see ' in failure.message else where}"
    return replace(failure, message=message).error()
