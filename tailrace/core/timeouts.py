"""Time limits that count only the time for which the limited work could have gone on."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

SLICES = 100


@asynccontextmanager
async def time_limit(
    seconds: float | None, is_paused: Callable[[], bool] = bool
) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but a suspended process or a busy event loop does not use it up.

    The time is counted in slices, and one that overruns counts only for its planned length.
    A slice at whose end `is_paused()` holds is not counted.
    """
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(None) as limit:
        if seconds is None:
            yield
            return
        slice_s = max(seconds / SLICES, min(seconds, 0.05))
        timer: asyncio.TimerHandle

        def count(left_s: float) -> None:
            nonlocal timer
            left_s -= 0 if is_paused() else slice_s
            if left_s > slice_s / 2:
                timer = loop.call_later(slice_s, count, left_s)
            else:
                limit.reschedule(loop.time())

        timer = loop.call_later(slice_s, count, seconds)
        try:
            yield
        finally:
            timer.cancel()
