"""A process of the reward pool. It serves plain functions in turn, or async ones side by side."""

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
from typing import Any

from msgspec import Struct

from tailrace.core import usercode
from tailrace.core.errors import Failure, InputError, shorten
from tailrace.core.pipes import Pipe
from tailrace.core.processes import die_with_parent, outlast_stop_signals
from tailrace.core.recipe.config import RewardConfig
from tailrace.core.records import Score
from tailrace.core.secrets import guard
from tailrace.rollout.rewards.builtin import BUILT_IN, math_score
from tailrace.rollout.rewards.results import failed
from tailrace.rollout.rewards.styles import BATCHED, RewardFunction

# Which call a reward's process is running at this moment, in memory that its parent shares.
#
# The parent reads it to charge time, and a crash, to the right call. It needs no answer for that,
# so it works while the process is stuck in C code, and after its death.


NOTHING, TAILRACE = 0, -1
"""In place of a call's number: the event loop waits, or Tailrace's own code runs."""

current_call: ContextVar[int] = ContextVar("current_call", default=NOTHING)


class Running:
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

    def follow(self, loop: asyncio.AbstractEventLoop) -> None:
        """From now on each task shows the `current_call` under which it was made."""

        def make_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
            return asyncio.Task(_Shown(work, self), loop=loop, **options)

        loop.set_task_factory(make_task)


class _Shown(Coroutine[Any, Any, Any]):
    """A coroutine that shows its call during each of its steps."""

    def __init__(self, work: Coroutine[Any, Any, Any], running: Running) -> None:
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


MAX_THREADS = 1024
"""For `asyncio.to_thread`, whose own few would make concurrent calls wait for each other."""


class Load(Struct, frozen=True, tag=True):
    config: RewardConfig
    filter: str | None


class Call(Struct, frozen=True, tag=True):
    number: int
    part: str | None
    """None is the filter, whose one score is 1 for a group that stays."""
    pickled: list[bytes]
    """The samples, apart, so that each has a row of its own that the function may change.

    Only a pickle keeps every value of a row, and only the parent can write here.
    """


class Cancel(Struct, frozen=True, tag=True):
    number: int


class Loaded(Struct, frozen=True, tag=True):
    failure: Failure | None = None
    batched: set[str] = set()
    concurrent: set[str] = set()
    """The async parts."""


class Returned(Struct, frozen=True, tag=True):
    number: int
    scores: list[Score]
    ran_programs: bool


def _load(config: RewardConfig) -> dict[str, RewardFunction]:
    functions = {}
    for name, part in config.all_parts().items():
        if part.fn == "math":
            math_score("1/1", "1")  # The first call is slow, and would count against a sample.
        if part.fn:
            key = config.key_of(name)
            guard(part.args)
            function = BUILT_IN.get(part.fn) or usercode.load(f"{key}.fn", part.fn, BUILT_IN)
            functions[name] = RewardFunction(key, function, part.args)
    return functions


def _verdict(keep: Callable[..., Any], group: list[dict[str, Any]]) -> Score:
    try:
        result = keep(group)
        if result is None or result not in (True, False):
            return failed(f"it returned {shorten(repr(result), 80)}, not True or False")
    except (Exception, SystemExit) as error:
        return usercode.failure(error)
    return Score(float(result))


def _work_of_children() -> int:
    """It rises whenever a child process has ended."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


class _Server:
    def __init__(self, connection: socket.socket, running: Running) -> None:
        self._connection, self._running = connection, running
        self._pipe: Pipe[Any] = Pipe(connection, Load | Call | Cancel)
        self._errors = itertools.count()
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def serve(self) -> None:
        order: Load = self._pipe.receive()
        try:
            self._functions = _load(order.config)
            keep = usercode.load("algorithm.filter", order.filter) if order.filter else bool
        except InputError as error:
            self._pipe.send(Loaded(Failure.of(error)))
            return
        batched = {name for name, each in self._functions.items() if each.style in BATCHED}
        concurrent = {name for name, each in self._functions.items() if each.is_async}
        self._work_at_start = _work_of_children()
        self._running.set(TAILRACE)
        self._pipe.send(Loaded(None, batched, concurrent))
        # One event loop for all calls, so that a reward can keep its connections.
        with asyncio.Runner() as runner:
            while (call := self._pipe.receive()).part not in concurrent:
                values = list(map(pickle.loads, call.pickled))
                with self._running.during(call.number):
                    if call.part is None:
                        scores = [_verdict(keep, values)]
                    else:
                        scores = self._functions[call.part].score(values, runner)
                    # An alarm that the function left set would strike another sample.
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

        self._running.follow(loop)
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
            if next(self._errors) < usercode.MAX_TRACEBACKS:
                print(text, file=sys.stderr)
        self._pipe.send(Returned(call.number, scores, _work_of_children() > self._work_at_start))


if __name__ == "__main__":
    outlast_stop_signals()  # Or a stop would fail the calls under way, and checkpoint that.
    descriptor, shared, parent = map(int, sys.argv[1:])
    die_with_parent(parent)
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    os.set_inheritable(shared, False)
    try:
        _Server(connection, Running(shared)).serve()
    except (EOFError, BrokenPipeError):
        sys.exit(0)
