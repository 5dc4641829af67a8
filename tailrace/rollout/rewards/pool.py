"""The pool of reward processes. They can be killed, so no reward can hang or crash the worker."""

import asyncio
import time
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from tailrace.core.errors import FatalError, counted
from tailrace.core.processes import available_cores
from tailrace.core.records import Score
from tailrace.rollout.rewards.handle import MAX_CONCURRENT, Interrupted, ProcessHandle
from tailrace.rollout.rewards.process import Loaded, LoadFunctions

SIGNAL_SPREAD_S = 0.5
"""A score is held back this long if a signal to the whole job may have spoiled it by killing a
process. By then the worker has the signal too, and stores nothing more."""
WAVES, ROWS, SAMPLES = 4, 8, 48
"""A function that has timed out on so many of each, with no success, always hangs."""
SAMPLES_OF_ANY_ROWS = 256
"""Stands in for `ROWS` when the data has fewer rows."""


class RewardPool:
    """Runs reward functions in processes. Async ones get separate processes from plain ones."""

    def __init__(self, load: LoadFunctions, import_timeout_s: float) -> None:
        self.loaded = Loaded()
        self._load = load
        self._import_timeout_s = import_timeout_s
        self._size = load.config.workers or max(2, min(16, available_cores() // 2))
        self._processes: list[ProcessHandle] = []
        self._plain = self._async = _Queue([], 0, self._load)

    async def start(self) -> None:
        """Starts the processes. Raises InputError if a function cannot be loaded."""
        config, filter = self._load.config, self._load.filter
        parts = {name for name, part in config.all_parts().items() if part.fn}
        if not parts and not filter:
            return
        plain = concurrent = await self._start_processes()
        self.loaded = plain[0].loaded
        if self.loaded.concurrent and (filter or parts - self.loaded.concurrent):
            concurrent = await self._start_processes()  # A plain call would block async ones.
        self._plain = _Queue(plain, 1, self._load)
        self._async = _Queue(concurrent, MAX_CONCURRENT, self._load)

    async def _start_processes(self) -> list[ProcessHandle]:
        processes = [ProcessHandle(self._load, self._import_timeout_s) for _ in range(self._size)]
        self._processes += processes
        starts = (process.start() for process in processes)
        for result in await asyncio.gather(*starts, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
        return processes

    async def call(self, part: str | None, values: list[Any], row: int) -> list[Score]:
        """Calls a part's function, or for None the filter. Raises FatalError if it always hangs.

        The call runs to its end even if the caller gives up, so the process stays usable.
        """
        queue = self._async if part in self.loaded.concurrent else self._plain
        queue.add(call := _PendingCall(part, values, row))
        return await call.answer

    def close(self) -> None:
        self._plain.close()
        self._async.close()
        for process in self._processes:
            process.kill()


@dataclass(slots=True, eq=False)
class _PendingCall:
    part: str | None
    values: list[Any]
    row: int
    may_retry: bool = True
    """Whether it has its one retry left for a process that ended from an unknown cause."""
    answer: asyncio.Future[list[Score]] = field(default_factory=asyncio.Future)


class _Queue:
    """Hands waiting calls to the least busy process that has fewer than `capacity` samples."""

    def __init__(self, processes: list[ProcessHandle], capacity: int, load: LoadFunctions) -> None:
        self._samples, self._capacity, self._load = dict.fromkeys(processes, 0), capacity, load
        self._waiting_by_row: OrderedDict[int, deque[_PendingCall]] = OrderedDict()
        self._hangs: defaultdict[str | None, _HangDetector] = defaultdict(_HangDetector)
        self._tasks: set[asyncio.Task[None]] = set()

    def add(self, call: _PendingCall) -> None:
        self._waiting_by_row.setdefault(call.row, deque()).append(call)
        self._dispatch()

    def close(self) -> None:
        self._waiting_by_row.clear()
        for task in self._tasks:
            task.cancel()

    def _dispatch(self) -> None:
        while self._waiting_by_row:
            usable = (each for each in self._samples if not each.needs_replacing)
            process = min(usable, key=self._samples.__getitem__, default=None)
            if process is None or self._samples[process] >= self._capacity:
                return
            row, calls = next(iter(self._waiting_by_row.items()))
            call = calls.popleft()
            if not calls:
                del self._waiting_by_row[row]
            if not call.answer.done():
                self._samples[process] += len(call.values)
                self._tasks.add(task := asyncio.create_task(self._run(process, call)))
                task.add_done_callback(self._tasks.discard)

    async def _run(self, process: ProcessHandle, call: _PendingCall) -> None:
        try:
            try:
                scores = await self._call(process, call)
            finally:
                self._samples[process] -= len(call.values)
                self._dispatch()
            if process.runs_programs or any(each.failure == "crash" for each in scores):
                await asyncio.sleep(SIGNAL_SPREAD_S)
            if not call.answer.done():
                call.answer.set_result(scores)
        except Exception as error:  # Passed on to the caller.
            if not call.answer.done():
                call.answer.set_exception(error)

    async def _call(self, process: ProcessHandle, call: _PendingCall) -> list[Score]:
        result: list[Score] | Score | None = None
        while result is None:
            began_at = time.monotonic()
            try:
                result = await process.call(call.part, call.values)
            except Interrupted as interruption:
                if not interruption.is_cause_known:
                    result, call.may_retry = None if call.may_retry else interruption.score, False
        if isinstance(result, Score):
            if result.failure == "timeout":
                self._timed_out(call, began_at, result)
            return [result] * len(call.values)
        if not all(each.failure for each in result):
            self._hangs[call.part].succeeded(time.monotonic())
        return result

    def _timed_out(self, call: _PendingCall, began_at: float, score: Score) -> None:
        """Ends the run if every call times out, since dropping each group would take hours."""
        if call.row in self._waiting_by_row:  # Other rows go first, in case this one is to blame.
            self._waiting_by_row.move_to_end(call.row)
        hangs = self._hangs[call.part]
        hangs.timed_out(call.row, len(call.values), began_at, time.monotonic())
        if hangs.always_hangs:
            parts, filter = self._load.config.all_parts(), self._load.filter
            name = f"filter {filter}" if call.part is None else f"reward {parts[call.part].fn}"
            raise FatalError(
                f"no sample of {counted(len(hangs.rows), 'row')} was scored: {name} "
                f"{score.detail}, on {hangs.samples} samples in a row"
            )


class _HangDetector:
    """Tells a function that always hangs from one that hangs now and then, by its timeouts.

    Hung calls outlast the healthy ones beside them, and so end together. Therefore a timeout counts
    only if its call began after the last success, and timeouts must come in several waves. A wave
    is made of calls that began after the wave before had timed out.
    """

    def __init__(self) -> None:
        self.rows: set[int] = set()
        self.samples = self._waves = 0
        self._succeeded_at = self._wave_ended_at = float("-inf")
        self._factor = 1

    def succeeded(self, now: float) -> None:
        self.rows.clear()
        self.samples = self._waves = 0
        self._succeeded_at, self._factor = now, 2

    def timed_out(self, row: int, samples: int, began_at: float, now: float) -> None:
        if began_at < self._succeeded_at:
            return
        self.rows.add(row)
        self.samples += samples
        if began_at >= self._wave_ended_at:
            self._waves, self._wave_ended_at = self._waves + 1, now

    @property
    def always_hangs(self) -> bool:
        """Whether the timeouts pass every threshold; after any success these are doubled."""
        waves, rows, samples = (
            each / self._factor for each in (self._waves, len(self.rows), self.samples)
        )
        is_widespread = rows >= ROWS or samples >= SAMPLES_OF_ANY_ROWS
        return waves >= WAVES and samples >= SAMPLES and is_widespread
