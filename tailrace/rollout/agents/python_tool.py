"""The built-in tool `python`: running the model's program within its limits."""

import asyncio
import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

from tailrace.core.errors import RunError
from tailrace.core.processes import describe_exit
from tailrace.core.recipe.agent import AgentConfig
from tailrace.rollout.sandbox import host, namespaces

MIN_OUTPUT_BYTES = 64 << 10
BYTES_PER_TOKEN = 16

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
        runner.sandbox.check("agent.tools: python", "agent.python_sandbox")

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
        self._command += [*map(str, limits), "0", *host.package_folders()]
        self._max_output = max(MIN_OUTPUT_BYTES, BYTES_PER_TOKEN * config.max_observation_tokens)
        self.sandbox = host.Sandbox(self._command, self._megabytes)

    async def contained(self, code: bytes, is_repeat: bool = False) -> tuple[str, int | None]:
        order = self.sandbox.order(code)
        output, status, report = await self._run(host.COMMAND, namespaces.FOLDER, order)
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
            env=host.environment(folder),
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
