"""The event loop and threads for users' code, and the clock that times each episode on them.

Agents and tools run apart from the worker's event loop, so that a slow one holds up no token.
"""

import asyncio
import functools
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, Literal, TypeVar

from tailrace.core.errors import FatalError

T = TypeVar("T")
_Call = tuple[Callable[[], Any], Future[Any]]
Activity = Literal["answer", "queue", "tool"]
"""Waiting for the engine; waiting for a slot, an event loop or the bus; running a tool."""

EXCUSED_REQUESTS = 1000
"""Requests between two answers that count as waiting. Any more are taken for an endless loop."""
CURRENT_CLOCK: ContextVar["EpisodeClock | None"] = ContextVar("clock", default=None)
"""The clock of the episode to which the running code belongs."""


class OutOfThreadsError(FatalError):
    """No more threads can be started. It ends the job, since the episode is not to blame."""


@functools.cache
def users_loop() -> asyncio.AbstractEventLoop:
    """The one event loop for users' code, so that agents and tools can share connections."""
    loop = asyncio.new_event_loop()
    loop.set_task_factory(_EpisodeTask)
    # With the usual few threads, `asyncio.to_thread` would make episodes wait for each other.
    loop.set_default_executor(ThreadPoolExecutor(max_workers=1 << 20))

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # Raised in a user's task.
                loop.run_forever()

    threading.Thread(target=run, name="agents", daemon=True).start()
    return loop


async def run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Awaits `work` on another thread's event loop. Cancelling this cancels the work."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a user's function; a plain one in a new daemon thread, which runs on if cancelled."""
    with closing(OwnThread()) as thread:
        return await thread.call(function, *args, **kwargs)


class OwnThread:
    """Makes one object's plain calls on one daemon thread, as a connection of sqlite3 demands.

    Calls must come one after the other. The thread lasts from the first until `close`.
    """

    def __init__(self) -> None:
        self.was_abandoned = False
        """Whether a call came while an earlier one still ran, and so got another thread."""
        self._calls: SimpleQueue[_Call | None] | None = None
        self._last: Future[Any] | None = None

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        result = await asyncio.wrap_future(
            self.submit(functools.partial(function, *args, **kwargs))
        )
        return await result if inspect.isawaitable(result) else result

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        if self._last and not self._last.done():
            self.was_abandoned = True
            self.close()
        if self._calls is None:
            calls: SimpleQueue[_Call | None] = SimpleQueue()
            try:
                threading.Thread(target=_serve, args=(calls,), daemon=True).start()
            except RuntimeError:
                raise OutOfThreadsError(
                    f"the machine allows no more than {threading.active_count():,} threads for "
                    "agents and tools; raise `ulimit -u`, make them async, or lower "
                    "engine.max_sequences"
                ) from None
            self._calls = calls
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._calls.put((function, future))
        self._last = future
        return future

    def close(self) -> None:
        calls, self._calls = self._calls, None
        if calls:
            calls.put(None)


def _serve(calls: SimpleQueue[_Call | None]) -> None:
    for function, future in iter(calls.get, None):
        try:
            future.set_result(function())
        except StopIteration as error:  # An asyncio future cannot hold this exception.
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)


class EpisodeClock:
    """Tracks from any thread what an episode is doing, to tell its own time from its waits."""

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

    def in_request(self) -> AbstractContextManager[None]:
        """Counts a request to Tailrace as waiting, with its way there and back."""
        self._requests += 1
        return self.doing("queue") if self._requests <= EXCUSED_REQUESTS else nullcontext()

    def note_answer(self) -> None:
        self._requests = 0

    def is_waiting(self, on_loop: "EpisodeClock | None") -> bool:
        """Whether the time limit is paused. `on_loop` is the episode that holds the users' loop."""
        if on_loop and not on_loop.has_ended:
            return on_loop is not self
        # If an ended episode still holds the loop, the loop is hung: waiting for it must time out.
        waits = self._doing["answer"] or (self._doing["queue"] and not on_loop)
        return bool(waits) and not self._doing["tool"]


class _EpisodeTask(asyncio.Task[Any]):
    """A task that remembers the clock of the episode that created it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> None:
        self.clock = CURRENT_CLOCK.get()
        super().__init__(work, loop=loop, **options)


def clock_on_users_loop() -> EpisodeClock | None:
    """The clock of the episode whose code holds the users' event loop at this moment."""
    task = asyncio.current_task(users_loop())
    return task.clock if isinstance(task, _EpisodeTask) else None
