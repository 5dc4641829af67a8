"""Starting, finding and signalling the processes of jobs.

A job's process holds a file lock and is in a session of its own. So it outlives a daemon that is
killed, and the next daemon can tell whether it lives without trusting a stored process id.
"""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, BinaryIO

import msgspec

from tailrace.core.errors import InputError
from tailrace.core.processes import describe_exit, kill_all, processes_with
from tailrace.core.rundir import read_json
from tailrace.daemon.home import Exit, JobFolder

CHECK_TIMEOUT_S = 600.0


def start(folder: JobFolder, devices: list[str] | None) -> subprocess.Popen[bytes]:
    """Starts a job's process, which inherits its lock. With `devices`, it sees only those GPUs."""
    lock = _try_lock(folder)
    assert lock is not None
    with lock:
        lock.truncate(0)
        folder.exit.unlink(missing_ok=True)
        visible = {} if devices is None else {"CUDA_VISIBLE_DEVICES": ",".join(devices)}
        return _spawn("train", folder, lock.fileno(), visible, pass_fds=[lock.fileno()])


def check(folder: JobFolder, gpus: Sequence[str]) -> None:
    """Raises InputError for a job that cannot run, or would not fit GPUs such as these.

    The check imports the job's code, so it runs in a child process.
    """
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
    child = _spawn("fit" if gpus else "check", folder, os.getpid(), visible)
    try:
        status = child.wait(CHECK_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise InputError(f"checking the job took over {CHECK_TIMEOUT_S:g} s") from None
    finally:
        kill_all(processes_with(os.getsid, child.pid))
        child.wait()
    if status != 0:
        outcome = read_exit(folder)
        raise InputError(outcome.error if outcome else f"checking the job {describe_exit(status)}")
    folder.exit.unlink()
    folder.output.unlink()


def is_alive(folder: JobFolder) -> bool:
    try:
        lock = _try_lock(folder)
    except FileNotFoundError:
        return False
    if lock:
        lock.close()
    return lock is None


def send_signal(folder: JobFolder, number: signal.Signals) -> bool:
    """Signals a job's process. Returns False if it is gone, or has not yet written its id."""
    if not is_alive(folder) or not (pid := folder.lock.read_text()).endswith("\n"):
        return False
    with contextlib.suppress(ProcessLookupError):
        os.kill(int(pid), number)
    return True


def read_exit(folder: JobFolder) -> Exit | None:
    try:
        return msgspec.json.decode(folder.exit.read_bytes(), type=Exit)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _try_lock(folder: JobFolder) -> BinaryIO | None:
    """Opens and locks the job's lock file until every copy is closed; None if it is locked."""
    file = folder.lock.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def _spawn(
    action: str, folder: JobFolder, number: int, variables: dict[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    inherited = {name: value for name, value in os.environ.items() if name != "TAILRACE_TOKEN"}
    given = read_json(folder.env, dict[str, str])
    module = "tailrace.daemon.job_main"
    with folder.output.open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, action, str(folder.path), str(number)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=folder.path,
            env={"HF_HUB_DISABLE_PROGRESS_BARS": "1"} | inherited | given | variables,
            start_new_session=True,
            **options,
        )
