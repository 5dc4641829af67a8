"""Processes: children that end with their parents, pipes to them, signals and time limits.

Either end of a pipe may be blocking or asyncio. A read after the other has gone raises EOFError.
"""

import asyncio
import contextlib
import ctypes
import math
import multiprocessing
import os
import resource
import signal
import socket
import struct
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from multiprocessing.connection import Connection
from multiprocessing.context import ForkContext, SpawnContext
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import psutil

from tailrace.core.errors import KilledError, RunError

_ECHO_S = 0.3
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_TRACKERS_S = 2.0
_SLICES = 100
_may_fork = False
Incoming = TypeVar("Incoming")
_LENGTH = struct.Struct("!i")  # The header that Connection puts before each message.


class Interrupted(KeyboardInterrupt):
    """A signal ended the command."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.exit_status = 128 + number

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return ["Interrupted. Run the cell again to go on."]


@contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Yields a list that collects the first stop signal, and each further Ctrl-C."""
    received: list[int] = []
    received_at = 0.0

    def note(number: int, _: object) -> None:
        nonlocal received_at
        # Schedulers and the daemon repeat SIGTERM, which must not cost the checkpoint. `timeout`
        # delivers SIGINT twice at once; a person takes longer.
        if not received or (number == signal.SIGINT and time.monotonic() - received_at > _ECHO_S):
            received.append(number)
            received_at = time.monotonic()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in numbers if is_main}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@asynccontextmanager
async def time_limit(
    seconds: float | None, is_paused: Callable[[], bool] = bool
) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but a suspended process or a busy event loop does not use it up.

    The time is counted in slices, and one that overruns counts only for its planned length.
    A slice at whose end `is_paused()` holds is not counted.
    """
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(None) as limit:
        if seconds is None:
            yield
            return
        slice_s = max(seconds / _SLICES, min(seconds, 0.05))
        timer: asyncio.TimerHandle

        def count(left_s: float) -> None:
            nonlocal timer
            left_s -= 0 if is_paused() else slice_s
            if left_s > slice_s / 2:
                timer = loop.call_later(slice_s, count, left_s)
            else:
                limit.reschedule(loop.time())

        timer = loop.call_later(slice_s, count, seconds)
        try:
            yield
        finally:
            timer.cancel()


def die_with_parent(parent: int, by: signal.Signals = signal.SIGKILL) -> None:
    """Has the kernel signal this process when `parent` ends, however it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(by), 0, 0, 0)
    if os.getppid() != parent:
        os.kill(os.getpid(), by)


def outlast_stop_signals() -> None:
    """Makes this process, but not its children, ignore the stop signals.

    Slurm and systemd signal every process of a job, which still needs its roles for a checkpoint.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    os.register_at_fork(after_in_child=_restore_stop_signals)


def _restore_stop_signals() -> None:
    signal.set_wakeup_fd(-1)  # Or a child's signal would wake its parent's event loop.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def allow_many_files() -> None:
    """Raises the limit on open files: each server request and agent client has a connection."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20), hard))


def name_process(role: str) -> None:
    """Names this process in `ps` and `top`, where forked processes would all look alike."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, f"tr-{role}".encode(), 0, 0, 0)


def adopt_orphans() -> None:
    """Keeps descendants whose parent ended below this process, where they can be found."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants(pid: int) -> list[psutil.Process]:
    """Sends SIGKILL to everything below `pid`, and returns those processes."""
    try:
        descendants = psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []
    kill_all(descendants)
    return descendants


def processes_with(id_of: Callable[[int], int], number: int) -> list[psutil.Process]:
    """The members of a process group or a session, given `os.getpgid` or `os.getsid`."""
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if id_of(pid) == number:
                members.append(psutil.Process(pid))
    return members


def reserve_port(host: str, port: int = 0) -> socket.socket:
    """Binds a port without listening, so that it is not given out but a server can still use it."""
    reservation = socket.socket()
    try:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((host, port))
    except (OSError, OverflowError):
        reservation.close()
        raise
    return reservation


def address_towards(host: str) -> str:
    """This machine's address on the route to `host`. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        address: str = probe.getsockname()[0]
    return address


def kill_all(processes: list[psutil.Process]) -> None:
    """Kills the processes. Python's resource trackers go last: they free the shared memory."""
    deadline = time.monotonic() + _TRACKERS_S
    for process in sorted(processes, key=_is_resource_tracker):
        while _is_resource_tracker(process) and time.monotonic() < deadline:
            time.sleep(0.01)
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _is_resource_tracker(process: psutil.Process) -> bool:
    try:
        return "multiprocessing.resource_tracker" in "".join(process.cmdline())
    except psutil.Error:
        return False


def allow_fork() -> None:
    """Declares that this process has no threads and has computed nothing yet."""
    global _may_fork
    _may_fork = True


def child_context() -> ForkContext | SpawnContext:
    """How to start a child. A fork shares the imports, but is safe only after `allow_fork`."""
    global _may_fork
    forking, _may_fork = _may_fork, False
    return multiprocessing.get_context("fork") if forking else multiprocessing.get_context("spawn")


def describe_exit(status: int) -> str:
    """Describes an exit status, as `subprocess` reports it, in words."""
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL (out of memory?)"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def ended(status: int, message: str) -> RunError:
    """The error for a process that ended with this status."""
    return (KilledError if status == -signal.SIGKILL else RunError)(message)


def available_cores() -> int:
    """The cores that this process may keep busy, with a container's quota taken into account."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores


def available_memory() -> int:
    """The bytes of this host's memory, or a container's limit if that is less."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return memory


class Pipe(Generic[Incoming]):
    """The blocking end of a pipe. Any thread may send."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        connection.setblocking(True)
        # A copy of the descriptor, so that the caller can still wait on its socket.
        self._socket, self._connection = connection, Connection(os.dup(connection.fileno()))
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            self._connection.send_bytes(msgspec.msgpack.encode(message))

    def ready(self, timeout_s: float = 0) -> bool:
        return self._connection.poll(timeout_s)

    def receive(self) -> Incoming:
        try:
            return self._decoder.decode(self._connection.recv_bytes())
        except OSError:  # A reset, or an end in the middle of a message.
            raise EOFError from None

    def close(self) -> None:
        self._connection.close()
        self._socket.close()


class AsyncPipe(Generic[Incoming]):
    """The asyncio end of a pipe."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any
    ) -> None:
        self._reader, self._writer = reader, writer
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)

    @classmethod
    async def open(cls, connection: socket.socket, incoming: Any) -> "AsyncPipe[Incoming]":
        return cls(*await asyncio.open_unix_connection(sock=connection), incoming)

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            body = msgspec.msgpack.encode(message)
            self._writer.write(_LENGTH.pack(len(body)) + body)

    async def receive(self) -> Incoming:
        try:
            (size,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return self._decoder.decode(await self._reader.readexactly(size))
        except ConnectionError:
            raise EOFError from None

    def close(self) -> None:
        self._writer.close()
