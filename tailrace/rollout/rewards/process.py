"""The main program of a reward process, and the messages that it exchanges with its parent."""

import asyncio
import itertools
import mmap
import os
import pickle
import resource
import signal
import socket
import sys
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from msgspec import Struct

from tailrace.core import usercode
from tailrace.core.errors import Failure, InputError, shorten
from tailrace.core.processes import Pipe, die_with_parent, outlast_stop_signals
from tailrace.core.recipe.config import RewardConfig
from tailrace.core.recipe.schema import REASONING_GYM
from tailrace.core.records import Score
from tailrace.core.secrets import guard
from tailrace.rollout.environments.reasoning_gym.reward import TaskReward
from tailrace.rollout.rewards.builtin import BUILT_IN, math_score
from tailrace.rollout.rewards.styles import BATCHED, RewardFunction, failed

MAX_THREADS = 1024
"""For `asyncio.to_thread`, whose small default would make calls wait for each other."""
NOTHING, TAILRACE = 0, -1
"""In place of a call's number: the event loop waits, or Tailrace's own code runs."""

current_call: ContextVar[int] = ContextVar("current_call", default=NOTHING)


class LoadFunctions(Struct, frozen=True, tag=True):
    config: RewardConfig
    filter: str | None
    tasks: list[str] = []
    """The recipe's tasks of reasoning-gym."""


class Loaded(Struct, frozen=True, tag=True):
    """The answer to `LoadFunctions`: a failure, or which parts take groups and which are async."""

    failure: Failure | None = None
    batched: set[str] = set()
    concurrent: set[str] = set()


class Call(Struct, frozen=True, tag=True):
    number: int
    part: str | None
    """None calls the filter, which gives one score: 1 to keep the group."""
    pickled: list[bytes]
    """One pickle a sample, so that each has a copy of the row that the function may change.

    Only pickle keeps every value of a row. It is safe here, since only the parent sends calls.
    """


class Cancel(Struct, frozen=True, tag=True):
    number: int


class CallResult(Struct, frozen=True, tag=True):
    number: int
    scores: list[Score]
    ran_programs: bool


class RunningCall:
    """The number of the call that a reward process is running, in memory shared with its parent.

    The parent reads it to charge time or a crash to the right call, even if the process is stuck
    in C code or dead.
    """

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, 8)
        self._cell = memoryview(mmap.mmap(descriptor, 8)).cast("q")

    @property
    def call(self) -> int:
        return self._cell[0]

    def set(self, call: int) -> None:
        self._cell[0] = call

    @contextmanager
    def during(self, call: int) -> Iterator[None]:
        before, self._cell[0] = self._cell[0], call
        try:
            yield
        finally:
            self._cell[0] = before


class _Server:
    """Loads the reward functions, then serves plain ones in turn or async ones concurrently."""

    def __init__(self, connection: socket.socket, running: RunningCall) -> None:
        self._connection, self._running = connection, running
        self._pipe: Pipe[Any] = Pipe(connection, LoadFunctions | Call | Cancel)
        self._tracebacks = itertools.count()
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def serve(self) -> None:
        wanted: LoadFunctions = self._pipe.receive()
        try:
            self._functions = _load(wanted.config, wanted.tasks)
            keep = usercode.load("algorithm.filter", wanted.filter) if wanted.filter else bool
        except InputError as error:
            self._pipe.send(Loaded(Failure.of(error)))
            return
        batched = {name for name, each in self._functions.items() if each.style in BATCHED}
        concurrent = {name for name, each in self._functions.items() if each.is_async}
        self._faults_at_start = _child_page_faults()
        self._running.set(TAILRACE)
        self._pipe.send(Loaded(None, batched, concurrent))
        # One event loop for all calls, so that a reward can keep its connections.
        with asyncio.Runner() as runner:
            while (call := self._pipe.receive()).part not in concurrent:
                values = list(map(pickle.loads, call.pickled))
                with self._running.during(call.number):
                    if call.part is None:
                        scores = [_run_filter(keep, values)]
                    else:
                        scores = self._functions[call.part].score(values, runner)
                    # An alarm that the function left set would interrupt the next call.
                    signal.alarm(0)
                self._answer(call, scores)
            self._serve_async(call, runner.get_loop())

    def _serve_async(self, first: Call, loop: asyncio.AbstractEventLoop) -> None:
        def begin(call: Call) -> None:
            current_call.set(call.number)
            self._tasks[call.number] = loop.create_task(self._score(call))
            self._tasks[call.number].add_done_callback(lambda _: self._tasks.pop(call.number))

        def read() -> None:
            try:
                with self._running.during(TAILRACE):
                    message = self._pipe.receive()
            except EOFError:
                os._exit(0)
            if isinstance(message, Call):
                begin(message)
            elif task := self._tasks.get(message.number):
                task.cancel()

        def make_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
            return asyncio.Task(_TrackedCoroutine(work, self._running), loop=loop, **options)

        loop.set_task_factory(make_task)
        loop.set_default_executor(ThreadPoolExecutor(MAX_THREADS))
        loop.add_reader(self._connection, read)
        begin(first)
        self._running.set(NOTHING)
        loop.run_forever()

    async def _score(self, call: Call) -> None:
        assert call.part is not None
        with self._running.during(TAILRACE):
            samples = list(map(pickle.loads, call.pickled))
        scores = await self._functions[call.part](samples)
        with self._running.during(TAILRACE):
            self._answer(call, scores)

    def _answer(self, call: Call, scores: list[Score]) -> None:
        for text in {each.traceback for each in scores} - {""}:
            if next(self._tracebacks) < usercode.MAX_TRACEBACKS:
                print(text, file=sys.stderr)
        self._pipe.send(
            CallResult(call.number, scores, _child_page_faults() > self._faults_at_start)
        )


class _TrackedCoroutine(Coroutine[Any, Any, Any]):
    """Wraps a task's coroutine, to show the call that created it as running during each step."""

    def __init__(self, work: Coroutine[Any, Any, Any], running: RunningCall) -> None:
        self._work, self._running, self._call = work, running, current_call.get()

    def send(self, value: Any) -> Any:
        with self._running.during(self._call):
            return self._work.send(value)

    def throw(self, *error: Any) -> Any:
        with self._running.during(self._call):
            return self._work.throw(*error)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._work.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)  # asyncio and anyio inspect a task's coroutine.


def _load(config: RewardConfig, tasks: list[str]) -> dict[str, RewardFunction]:
    functions = {}
    for name, part in config.all_parts().items():
        if part.fn == "math":
            math_score("1/1", "1")  # The first call is slow, and would count against a sample.
        key = config.key_of(name)
        guard(part.args)
        if part.fn == REASONING_GYM:
            make = partial(TaskReward, tasks, config.timeout_s)
            functions[name] = RewardFunction(key, usercode.made(f"{key}.fn", make, part.args), {})
        elif part.fn:
            names = [*BUILT_IN, REASONING_GYM]
            function = BUILT_IN.get(part.fn) or usercode.load(f"{key}.fn", part.fn, names)
            functions[name] = RewardFunction(key, function, part.args)
    return functions


def _run_filter(keep: Callable[..., Any], group: list[dict[str, Any]]) -> Score:
    try:
        result = keep(group)
        if result is None or result not in (True, False):
            return failed(f"it returned {shorten(repr(result), 80)}, not True or False")
    except (Exception, SystemExit) as error:
        return usercode.failure(error)
    return Score(float(result))


def _child_page_faults() -> int:
    """A count that rises whenever a child process ends, and so shows that one was run."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


if __name__ == "__main__":
    outlast_stop_signals()  # Otherwise a stop would fail calls, and checkpoint those failures.
    descriptor, shared, parent = map(int, sys.argv[1:])
    die_with_parent(parent)
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    os.set_inheritable(shared, False)
    try:
        _Server(connection, RunningCall(shared)).serve()
    except (EOFError, BrokenPipeError):
        sys.exit(0)
