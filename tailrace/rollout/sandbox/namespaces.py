"""Runs a command in new Linux namespaces. This file is run as a script, without site packages.

Its input is a marshalled dict of `run`'s arguments. The command writes to its standard output. On
standard error comes the command's exit status, or else why the sandbox could not be made.

There are three processes: this one, outside; the first of the new PID namespace, whose exit kills
all the others; and the command, which has no privileges.
"""

# Importing pathlib would slow down every call.
# ruff: noqa: PTH102, PTH103, PTH106, PTH110, PTH112, PTH120, PTH123, PTH208, PTH211

import ctypes
import errno
import marshal
import os
import select
import signal
import struct
import sys

FOLDER = "/tmp/program"
_USER, _HOST = 1000, "/.host"
_NAMESPACES = 0x7C020000  # CLONE_NEWNS, NEWUTS, NEWIPC, NEWUSER, NEWPID and NEWNET.
_READ_ONLY, _NO_SETUID, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 2, 32, 4096, 1 << 14, 1 << 18
_DETACH, _SET_DUMPABLE, _SET_SECCOMP, _NO_NEW_PRIVILEGES = 2, 4, 22, 38
# The architecture's number; socket; then add_key, request_key, keyctl and io_uring_setup.
_SYSTEM_CALLS = {
    "x86_64": (0xC000003E, 41, 248, 249, 250, 425),
    "aarch64": (0xC00000B7, 198, 217, 218, 219, 425),
}
_libc = ctypes.CDLL(None, use_errno=True)


def run(command: list[str], code: bytes, view: list[tuple[str, str, str]], megabytes: int) -> None:
    """Runs the command. `view` lists ("show" or "hide", path, "") and ("link", path, target)."""
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _NAMESPACES)
    _write("/proc/self/setgroups", b"deny")
    _write("/proc/self/uid_map", b"%d %d 1" % (_USER, user))
    _write("/proc/self/gid_map", b"%d %d 1" % (_USER, group))
    if first := os.fork():
        os.waitpid(first, 0)
        return
    _build_root(view, megabytes)
    os.chdir(FOLDER)
    _write("main.py", code)
    _call("sethostname", b"sandbox", 7)
    _call("prctl", _SET_DUMPABLE, 0, 0, 0, 0)
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _filter_system_calls()
    # Without a handler, no signal from within reaches a namespace's first process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGCHLD])
    if child := os.fork():
        os.write(2, b"%d" % _watch(child))
        return
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.setsid()
    os.dup2(1, 2)
    os.execv(command[0], command)  # As the user is not root here, this drops every capability.


def _build_root(view: list[tuple[str, str, str]], megabytes: int) -> None:
    """Switches to a root file system in memory, with read-only mounts of the paths in `view`."""
    _call("mount", None, b"/", None, _RECURSIVE | _PRIVATE, None)
    size = b"size=%dm,nr_inodes=65536,mode=755" % megabytes
    _call("mount", b"tmpfs", b"/tmp", b"tmpfs", _NO_SETUID, size)
    os.mkdir(f"/tmp{_HOST}")
    _call("pivot_root", b"/tmp", os.fsencode(f"/tmp{_HOST}"))
    os.chdir("/")
    for folder in (FOLDER, "/dev/shm", "/proc", "/etc"):
        os.makedirs(folder)
    _write("/etc/passwd", f"sandbox:x:{_USER}:{_USER}::{FOLDER}:/bin/sh\n".encode())
    for kind, path, target in view:
        _place(kind, path, target)
    with open(f"{_HOST}/proc/self/mountinfo", "rb") as mounts:
        points = [line.split()[4] for line in mounts]
    for point in points:
        head, *escaped = point.split(b"\\")
        path = os.fsdecode(head + b"".join(bytes([int(e[:3], 8)]) + e[3:] for e in escaped))
        if path != "/" and not f"{path}/".startswith(f"{_HOST}/") and os.path.exists(path):
            # The flags that the host has set must be repeated.
            kept = os.statvfs(path).f_flag & (os.ST_NODEV | os.ST_NOEXEC)
            flags = _REMOUNT | _BIND | _READ_ONLY | _NO_SETUID | kept
            _call("mount", None, os.fsencode(path), None, flags, None)
    # Old kernels and some containers refuse this, and Python does without.
    _libc.mount(b"proc", b"/proc", b"proc", _READ_ONLY | _NO_SETUID, b"subset=pid")
    _call("umount2", os.fsencode(_HOST), _DETACH)
    os.rmdir(_HOST)


def _place(kind: str, path: str, target: str) -> None:
    if kind == "hide":
        _call("mount", b"tmpfs", os.fsencode(path), b"tmpfs", 0, None)
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if kind == "link":
        os.symlink(target, path)
        return
    if os.path.isdir(_HOST + path):
        os.makedirs(path, exist_ok=True)
    else:
        _write(path, b"")
    _call("mount", os.fsencode(_HOST + path), os.fsencode(path), None, _BIND | _RECURSIVE, None)


def _filter_system_calls() -> None:
    """Blocks what namespaces do not isolate: the user's keyring, and sockets to a VM's host."""
    if (machine := os.uname().machine) not in _SYSTEM_CALLS:
        raise OSError(f"the system calls of {machine} are not known")
    architecture, socket, *forbidden = _SYSTEM_CALLS[machine]
    load, equals, at_least, answer = 0x20, 0x15, 0x35, 0x06
    allow, deny = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x50000 | errno.EPERM)
    # An instruction, how many to skip if it holds and if not, and its operand.
    steps = [(load, 0, 0, 4), (equals, 1, 0, architecture), deny]
    steps += [(load, 0, 0, 0), (at_least, 0, 1, 1 << 30), deny]  # The calls of x32.
    for number in forbidden:
        steps += [(equals, 0, 1, number), deny]
    steps += [(equals, 1, 0, socket), allow, (load, 0, 0, 16)]
    for family in (1, 2, 10, 16):  # Unix, IPv4, IPv6 and netlink, which stay in the namespace.
        steps += [(equals, 0, 1, family), allow]
    steps.append(deny)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
    _call("prctl", _SET_SECCOMP, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0)


def _watch(child: int) -> int:
    """The command's exit status; -SIGKILL if there are too many processes or the caller is gone."""
    most = 64 + 2 * (os.cpu_count() or 1)
    reader_gone = select.poll()
    reader_gone.register(2, 0)
    while not reader_gone.poll(0) and len(os.listdir("/proc")) <= most:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == child:
            return os.waitstatus_to_exitcode(status)
        if not ended:
            signal.sigtimedwait([signal.SIGCHLD], 0.05)
    return -signal.SIGKILL


def _call(name: str, *arguments: int | bytes | None) -> None:
    words = (ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments)
    if getattr(_libc, name)(*words):
        number = ctypes.get_errno()
        is_capped = name == "unshare" and number == errno.ENOSPC
        cause = "the sysctl user.max_*_namespaces is too low" if is_capped else os.strerror(number)
        raise OSError(f"{name}: {cause}")


def _write(path: str, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)


if __name__ == "__main__":
    try:
        run(**marshal.loads(sys.stdin.buffer.read()))
    except (OSError, AttributeError) as error:  # AttributeError if this is not Linux.
        os.write(2, os.fsencode(str(error)))
    os._exit(0)
