"""Which call a reward's process is running at this moment, in memory that its parent shares.

The parent reads it to charge time, and a crash, to the right call. It needs no answer for that,
so it works while the process is stuck in C code, and after its death.
"""

import asyncio
import mmap
import os
from collections.abc import Coroutine, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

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
