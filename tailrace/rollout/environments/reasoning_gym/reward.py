"""The reward `reasoning-gym`: the score that a task's own grader gives the last `<answer>`.

Many graders pass the answer to `eval`, directly or through sympy. So every task that has a grader
of its own is graded in a sandbox.
"""

import contextlib
import dataclasses
import os
import pickle
import socket
import subprocess
import sys
from importlib import import_module
from typing import Any

from tailrace.core.errors import shorten
from tailrace.core.recipe.schema import REASONING_GYM
from tailrace.core.records import Sample
from tailrace.rollout.environments.reasoning_gym import grader, tasks
from tailrace.rollout.rewards.builtin import answer_text
from tailrace.rollout.sandbox import host

MEMORY_MB = 4096
GRADING_SHARE = 0.8
"""Of `reward.timeout_s`. Past that, only the one answer's process is ended, not the sandbox."""
_START = "import runpy, sys; sys.path += sys.argv[2:]; runpy.run_path('main.py', None, '__main__')"


class GraderError(RuntimeError):
    """The task's grader gave no score for an answer."""


class TaskReward:
    """Grades the samples of the recipe's tasks. Raises InputError if it cannot do so safely."""

    def __init__(self, names: list[str], timeout_s: float, sandbox: bool = True) -> None:
        self._tasks = {name: tasks.create(name) for name in names}
        self._limit_s, self._process = GRADING_SHARE * timeout_s, None
        self._is_contained = sandbox
        if own := next((name for name, each in self._tasks.items() if _has_grader(each)), None):
            if sandbox:
                probe = host.Sandbox([sys.executable, "-I", "main.py"], MEMORY_MB)
                probe.check(f"the grader of {own}", "the reward's args.sandbox")
            self._process = _GraderProcess(sandbox)
            # It is started now, since its imports would count against the first sample.
            self._grade(own, "", self._tasks[own][0], may_fail=True)

    def __call__(self, sample: Sample) -> float:
        name, entry = sample.row["task"], sample.row
        answer = import_module("reasoning_gym.utils").extract_answer(answer_text(sample))
        if answer is None:
            return 0.0
        if not _has_grader(self._tasks[name]):
            return float(self._tasks[name].score_answer(answer, entry))
        return self._grade(name, answer, entry)

    def _grade(self, name: str, answer: str, entry: Any, may_fail: bool = False) -> float:
        assert self._process
        config = self._tasks[name].config
        settings = {each.name: getattr(config, each.name) for each in dataclasses.fields(config)}
        entry = {key: entry[key] for key in ("question", "answer", "metadata")}
        task = tasks.parse(name)[0]
        line = self._process.ask((task, settings, answer, entry, self._limit_s, MEMORY_MB))
        if not line:  # The answer has killed it.
            self._process = _GraderProcess(self._is_contained)
        with contextlib.suppress(ValueError):
            if 0 <= (score := float(line)) <= 1:
                return score
        if line and may_fail:
            return 0.0
        cause = line[1:] if line[:1] == "!" else f"gave {line!r}" if line else "was killed"
        raise GraderError(f"the grader of {REASONING_GYM}:{task} {shorten(cause, 300)}")


def _has_grader(task: Any) -> bool:
    """Whether the task does more than compare two texts."""
    plain = import_module("reasoning_gym.dataset").ProceduralDataset.score_answer
    return type(task).score_answer is not plain


class _GraderProcess:
    """A running `grader.py`. It ends when this process does, since its socket then closes."""

    def __init__(self, is_contained: bool) -> None:
        self._socket, theirs = socket.socketpair()
        self._lines = self._socket.makefile("r", errors="replace")
        with theirs, open(grader.__file__, "rb") as file:  # noqa: PTH123
            arguments = [str(theirs.fileno()), *host.package_folders()]
            inner = [sys.executable, "-I", "-c", _START, *arguments]
            self._popen = subprocess.Popen(
                host.COMMAND if is_contained else [sys.executable, "-P", file.name, arguments[0]],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE if is_contained else None,
                pass_fds=[theirs.fileno()],
                env=host.environment() if is_contained else os.environ,
                start_new_session=True,
            )
            assert self._popen.stdin
            with self._popen.stdin as order:
                order.write(host.Sandbox(inner, MEMORY_MB).order(file.read()) * is_contained)

    def ask(self, request: tuple[Any, ...]) -> str:
        """Returns the answering line, or nothing if the process has ended."""
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(pickle.dumps(request))
            if line := self._lines.readline().strip():
                return line
        self._popen.kill()
        self._popen.wait()
        return ""
