"""The host's side of the sandbox: how to start one, and which files it is shown."""

import marshal
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tailrace.core.errors import InputError, shorten
from tailrace.core.processes import describe_exit
from tailrace.rollout.sandbox import namespaces

COMMAND = (sys.executable, "-I", "-S", namespaces.__file__)
"""Starts a sandbox, which reads `Sandbox.order` from its standard input."""
PROBE_TIMEOUT_S = 120

# What a program may read of the system. Not all of /usr, where many images keep the user's project.
_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec"),
    *("/usr/local/lib", "/usr/local/lib64", "/usr/share/zoneinfo", "/usr/share/fonts"),
    *("/etc/ld.so.cache", "/etc/alternatives", "/etc/fonts", "/nix/store"),
    *("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"),
)
_STREAMS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}


class Sandbox:
    """Describes sandboxes in which `command` runs, with room for `megabytes` of files."""

    def __init__(self, command: list[str], megabytes: int) -> None:
        self._settings = {"command": command, "view": _view(), "megabytes": megabytes}

    def order(self, code: bytes) -> bytes:
        """The input of `COMMAND`. The command finds `code` in its folder, as main.py."""
        return marshal.dumps(self._settings | {"code": code})

    def check(self, subject: str, opt_out: str) -> None:
        """Raises InputError if this machine cannot make one. The command must run main.py."""
        try:
            done = subprocess.run(
                COMMAND,
                input=self.order(b"import msgspec; print('ready')"),
                capture_output=True,
                env=environment(),
                timeout=PROBE_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = str(error)
        else:
            if done.stdout.endswith(b"ready\n"):
                return
            output = (done.stdout or done.stderr).decode(errors="replace").strip()
            cause = output.rpartition("\n")[2] or f"it {describe_exit(done.returncode)}"
        raise InputError(
            f"{subject} cannot be contained on {os.uname().nodename} "
            f"({shorten(cause, 200)}); allow Linux's user namespaces there, or contain the job "
            f"yourself and set {opt_out} = false"
        )


def environment(folder: str = namespaces.FOLDER) -> dict[str, str]:
    """The variables of a program that works in `folder`. None of the run's is among them."""
    # An interpreter from a cluster's environment module needs LD_LIBRARY_PATH for its libraries.
    found = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    inside = [each for each in found if Path(each).is_relative_to(sys.base_prefix)]
    fixed = {"PATH": os.defpath, "HOME": folder, "TMPDIR": folder, "OMP_NUM_THREADS": "1"}
    return fixed | ({"LD_LIBRARY_PATH": ":".join(inside)} if inside else {})


def package_folders() -> list[str]:
    """The folders of installed packages. Editable installs and PYTHONPATH are the user's files."""
    return [each for each in sys.path if Path(each).name in ("site-packages", "dist-packages")]


def _view() -> list[tuple[str, str, str]]:
    """What to show, hide or link, as `namespaces.run` takes it. Parents come first."""
    # Not the whole of a prefix: a project's folder may itself be the virtual environment.
    python = [sys.executable, f"{sys.prefix}/pyvenv.cfg", f"{sys.base_prefix}/lib"]
    python += [getattr(sys, "_base_executable", sys.executable), sysconfig.get_path("stdlib")]
    links = {Path("/dev", name): f"/proc/self/fd{number}" for name, number in _STREAMS.items()}
    wanted = [Path(each) for each in (*_SYSTEM, *python, *package_folders())]
    shown = {_follow(each.absolute(), links) for each in wanted if os.access(each, os.F_OK)}
    private = (Path.cwd(), Path(os.environ.get("HOME", "/")), Path(tempfile.gettempdir()))
    hidden = {each.resolve() for each in private if os.access(each, os.F_OK)} - shown
    view = []
    for path in sorted({*shown, *hidden, *links}):
        around = next((each for each in path.parents if each in shown or each in hidden), None)
        if path in hidden and around in shown:
            view.append(("hide", str(path), ""))
        elif path not in hidden and around not in shown:
            view.append(("link" if path in links else "show", str(path), links.get(path, "")))
    return view


def _follow(path: Path, links: dict[Path, str]) -> Path:
    """Resolves a path, and adds the symbolic links on the way to `links`."""
    real = Path("/")
    for part in path.parts[1:]:
        real = real.parent if part == ".." else real / part
        if real.is_symlink():
            links[real] = str(real.readlink())
            real = _follow(real.parent / links[real], links)
    return real
