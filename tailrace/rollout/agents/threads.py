"""Users' code runs on threads of its own, so that a slow tool holds up no token."""

import asyncio
import contextlib
import functools
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Literal, TypeVar

from tailrace.core.errors import FatalError

# Telling an episode's own time from the time for which it waits on Tailrace.


Activity = Literal["answer", "queue", "tool"]
"""Waiting for the engine; waiting for a slot, an event loop or the bus; running a tool."""

EXCUSED_REQUESTS = 1000
"""Between two answers. An episode that makes more is taken to be in a loop of its own."""


class Clock:
    """What an episode is doing. Any thread may say so."""

    def __init__(self) -> None:
        self.has_ended = False
        self._doing: Counter[Activity] = Counter()
        self._requests = 0
        self._lock = threading.Lock()

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        with self._lock:
            self._doing[activity] += 1
        try:
            yield
        finally:
            with self._lock:
                self._doing[activity] -= 1

    def requesting(self) -> AbstractContextManager[None]:
        """Around a request to Tailrace, with its way there and back."""
        self._requests += 1
        return self.doing("queue") if self._requests <= EXCUSED_REQUESTS else nullcontext()

    def note_answer(self) -> None:
        self._requests = 0

    def is_waiting(self, on_loop: "Clock | None") -> bool:
        """`on_loop` is of the episode whose code has the users' event loop just now."""
        if on_loop and not on_loop.has_ended:
            return on_loop is not self
        # Code that has the loop after its episode's end has hung it, and no wait for it will end.
        waits = self._doing["answer"] or (self._doing["queue"] and not on_loop)
        return bool(waits) and not self._doing["tool"]


CURRENT: ContextVar[Clock | None] = ContextVar("clock", default=None)
"""Of the episode to which the running code belongs."""


T = TypeVar("T")


class OutOfThreadsError(FatalError):
    """It ends the job, since it is no fault of the episode that meets it."""


class _Task(asyncio.Task[Any]):
    """It knows its episode."""

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> None:
        self.clock = CURRENT.get()
        super().__init__(work, loop=loop, **options)


@functools.cache
def users_loop() -> asyncio.AbstractEventLoop:
    """One for the process, so that agents and tools can share their connections."""
    loop = asyncio.new_event_loop()
    loop.set_task_factory(_Task)
    # With the usual few threads, `asyncio.to_thread` would make episodes wait for each other.
    loop.set_default_executor(ThreadPoolExecutor(max_workers=1 << 20))

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # Raised in a user's task.
                loop.run_forever()

    threading.Thread(target=run, name="agents", daemon=True).start()
    return loop


def on_users_loop() -> Clock | None:
    """The clock of the episode whose code runs there at this moment."""
    task = asyncio.current_task(users_loop())
    return task.clock if isinstance(task, _Task) else None


async def run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """From any loop. Cancelling it cancels the work."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Sync or async. A thread cannot be ended, so one that is given up is left to itself."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except StopIteration as error:  # No future takes this one.
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
    except RuntimeError:
        raise OutOfThreadsError(
            f"the machine allows no more than {threading.active_count():,} threads for agents and "
            "tools; raise `ulimit -u`, make them async, or lower engine.max_sequences"
        ) from None
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result
