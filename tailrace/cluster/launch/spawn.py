"""Starting the fork server's process. It needs only the standard library, so it can come first."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MAX_SOCKET_FOLDER = 30
# Defaults for the roles' environment; the user's settings win.
ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    # A generated row, or an episode that is played again, may depend on the order of a set.
    "PYTHONHASHSEED": "0",
    # Nothing may start threads or CUDA before the fork.
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    # Both ends of a broadcast must agree on it, and SGLang turns it off.
    "NCCL_CUMEM_ENABLE": "0",
    # Roles share cores, so a thread without work must sleep. It first spins for about 0.1 ms,
    # within which the next part of a layer usually comes.
    "OMP_WAIT_POLICY": "PASSIVE",
    "GOMP_SPINCOUNT": "3000",
    # Each step frees and allocates the same tensors: keep their memory, in large pages.
    "GLIBC_TUNABLES": (
        "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=268435456"
        ":glibc.malloc.trim_threshold=2147483648"
    ),
}


class Spawned(NamedTuple):
    """A fork server that is importing torch, or has done so."""

    process: subprocess.Popen[bytes]
    connection: socket.socket
    scratch: Path
    log: Path


_waiting: list[Spawned] = []


def spawn() -> Spawned:
    """The server that was given a `head_start`, or else a new one."""
    if _waiting:
        return _waiting.pop()
    # A socket's path has about 100 bytes at most. Only the user can enter the folder.
    parent = None if len(tempfile.gettempdir().encode()) < _MAX_SOCKET_FOLDER else "/tmp"
    scratch = Path(tempfile.mkdtemp(prefix="tailrace-", dir=parent))
    ours, theirs = socket.socketpair()
    arguments = [str(theirs.fileno()), str(os.getpid()), str(scratch)]
    with theirs, (log := scratch / "log").open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tailrace.cluster.launch.forkserver", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            env=ENVIRONMENT | os.environ,
            # Out of the terminal's reach: Ctrl-C is for the command to handle.
            start_new_session=True,
        )
    return Spawned(process, ours, scratch, log)


@contextlib.contextmanager
def head_start() -> Iterator[None]:
    """Starts a server for the block's first `spawn`, and ends it if nothing has taken it."""
    with contextlib.suppress(OSError):  # The next `spawn` meets it again, where it is reported.
        _waiting.append(spawn())
    try:
        yield
    finally:
        while _waiting:
            unused = _waiting.pop()
            unused.process.kill()
            unused.process.wait()
            unused.connection.close()
            shutil.rmtree(unused.scratch, ignore_errors=True)
