"""The built-in tool `python`: running the model's program, and choosing the files that it sees."""

import asyncio
import contextlib
import marshal
import math
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

from tailrace.core.errors import InputError, RunError, shorten
from tailrace.core.processes import describe_exit
from tailrace.core.recipe.config import AgentConfig
from tailrace.rollout.agents import sandbox

MIN_OUTPUT_BYTES = 64 << 10
BYTES_PER_TOKEN = 16
PROBE_TIMEOUT_S = 120

# What a program may read of the system. Not all of /usr, where many images keep the user's project.
_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec"),
    *("/usr/local/lib", "/usr/local/lib64", "/usr/share/zoneinfo", "/usr/share/fonts"),
    *("/etc/ld.so.cache", "/etc/alternatives", "/etc/fonts", "/nix/store"),
    *("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"),
)
_STREAMS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}

_SANDBOX = (sys.executable, "-I", "-S", sandbox.__file__)
# Sets limits and runs main.py. Without a sandbox, the CPU limit ends what the program detaches.
_START = """
import ctypes, resource, runpy, sys, traceback
ctypes.CDLL(None).prctl(1, 9, 0, 0, 0)
for name, limit in zip(("AS", "CPU", "FSIZE", "CORE"), map(int, sys.argv[1:5])):
    kind = getattr(resource, "RLIMIT_" + name)
    most = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (limit if most < 0 else min(limit, most),) * 2)
sys.path += [each for each in sys.argv[5:] if each not in sys.path]
del sys.argv[1:]
try:
    runpy.run_path("main.py", run_name="__main__")
except Exception as error:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != "main.py":
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
"""


def python_tool(config: AgentConfig) -> Callable[[str], Awaitable[str]]:
    """Makes the tool's function. Raises InputError if this machine cannot sandbox a program."""
    runner = _Runner(config)
    if config.python_sandbox:
        runner.check_sandbox()

    async def python(code: str) -> str:
        """Runs a Python program, and returns what it prints.

        Args:
            code: The whole program. Nothing is kept from earlier calls.
        """
        run = runner.contained if config.python_sandbox else runner.uncontained
        output, status = await run(code.encode(errors="replace"))
        if status is None:
            return f"{output}\n[ended: too much output]"
        return f"{output}\n[the program {describe_exit(status)}]" if status else output

    return python


class _Runner:
    """Runs programs. Each gives its output and exit status, or no status after too much output."""

    def __init__(self, config: AgentConfig) -> None:
        self._megabytes = config.python_memory_mb
        limits = self._megabytes << 20, math.ceil(config.tool_timeout_s) + 1, self._megabytes << 20
        self._command = [sys.executable, "-I", "-u", "-X", "utf8", "-c", _START]
        self._command += [*map(str, limits), "0", *_package_folders()]
        self._max_output = max(MIN_OUTPUT_BYTES, BYTES_PER_TOKEN * config.max_observation_tokens)
        self._view = _sandbox_view()

    def check_sandbox(self) -> None:
        try:
            done = subprocess.run(
                _SANDBOX,
                input=self._input(b"import msgspec; print('ready')"),
                capture_output=True,
                env=_environment(sandbox.FOLDER),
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
            f"agent.tools: python cannot be contained on {os.uname().nodename} "
            f"({shorten(cause, 200)}); allow Linux's user namespaces there, or contain the job "
            "yourself and set agent.python_sandbox = false"
        )

    async def contained(self, code: bytes, is_repeat: bool = False) -> tuple[str, int | None]:
        output, status, report = await self._run(_SANDBOX, sandbox.FOLDER, self._input(code))
        if status == 0:
            if not report.lstrip("-").isdigit():
                raise RunError(f"the sandbox of the python tool failed: {report}")
            status = int(report)
        # A scheduler sends SIGTERM to every process of a job, so it is not the program's result.
        if status == -signal.SIGTERM and not is_repeat:
            return await self.contained(code, is_repeat=True)
        return output, status

    async def uncontained(self, code: bytes) -> tuple[str, int | None]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            Path(folder, "main.py").write_bytes(code)
            return (await self._run(tuple(self._command), folder, None))[:2]

    def _input(self, code: bytes) -> bytes:
        shared = {"command": self._command, "view": self._view, "megabytes": self._megabytes}
        return marshal.dumps(shared | {"code": code})

    async def _run(
        self, command: tuple[str, ...], folder: str, stdin: bytes | None
    ) -> tuple[str, int | None, str]:
        """Returns output, status and the sandbox's report. Only the sandbox is given `stdin`."""
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if stdin else subprocess.STDOUT,
            cwd="/" if stdin else folder,
            env=_environment(folder),
            start_new_session=True,
        )
        assert process.stdin is not None and process.stdout is not None
        status, report = None, b""
        try:
            process.stdin.write(stdin or b"")
            process.stdin.close()
            output = await process.stdout.readexactly(self._max_output + 1)
        except asyncio.IncompleteReadError as whole:
            output, status = whole.partial, await process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if process.stderr:
                report = await process.stderr.read()
            with contextlib.suppress(TimeoutError):  # What it detached may keep the pipe open.
                await asyncio.wait_for(process.communicate(), 1)
        text = output[: self._max_output].decode(errors="replace")
        return text, status, report.decode(errors="replace")


def _environment(folder: str) -> dict[str, str]:
    # An interpreter from a cluster's environment module needs LD_LIBRARY_PATH for its libraries.
    found = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    inside = [each for each in found if Path(each).is_relative_to(sys.base_prefix)]
    fixed = {"PATH": os.defpath, "HOME": folder, "TMPDIR": folder, "OMP_NUM_THREADS": "1"}
    return fixed | ({"LD_LIBRARY_PATH": ":".join(inside)} if inside else {})


def _package_folders() -> list[str]:
    """The folders of installed packages. Editable installs and PYTHONPATH are the user's files."""
    return [each for each in sys.path if Path(each).name in ("site-packages", "dist-packages")]


def _sandbox_view() -> list[tuple[str, str, str]]:
    """What to show, hide or link, as `sandbox.run` takes it. A folder comes before its contents."""
    # Not the whole of a prefix: a project's folder may itself be the virtual environment.
    python = [sys.executable, f"{sys.prefix}/pyvenv.cfg", f"{sys.base_prefix}/lib"]
    python += [getattr(sys, "_base_executable", sys.executable), sysconfig.get_path("stdlib")]
    links = {Path("/dev", name): f"/proc/self/fd{number}" for name, number in _STREAMS.items()}
    wanted = [Path(each) for each in (*_SYSTEM, *python, *_package_folders())]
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
