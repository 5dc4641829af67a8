"""Telling an episode's own time from the time for which it waits on Tailrace."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Literal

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
