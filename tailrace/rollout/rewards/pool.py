"""Rewards run in processes that can be killed, so none can hang or crash the worker."""

import asyncio
import time
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from tailrace.core.errors import FatalError, counted
from tailrace.core.processes import available_cores
from tailrace.core.recipe.config import RewardConfig
from tailrace.core.records import Score
from tailrace.rollout.rewards.process import Load, Loaded
from tailrace.rollout.rewards.scorer import MAX_CONCURRENT, Interrupted, Scorer

# Telling a reward that always hangs from one that hangs now and then.


WAVES, ROWS, SAMPLES = 4, 8, 48
SAMPLES_OF_ANY_ROWS = 256
"""For data that has fewer than `ROWS` rows."""


class Hangs:
    """The timeouts of one function since its last success.

    Hung calls outlast the healthy ones beside them, and so end together. Therefore only those
    count that began after the last success, and they must come in several waves: each of calls
    that began after the wave before had timed out.
    """

    def __init__(self) -> None:
        self.rows: set[int] = set()
        self.samples = self._waves = 0
        self._succeeded_at = self._wave_ended_at = float("-inf")
        self._patience = 1

    def succeeded(self, now: float) -> None:
        self.rows.clear()
        self.samples = self._waves = 0
        self._succeeded_at, self._patience = now, 2

    def timed_out(self, row: int, samples: int, began_at: float, now: float) -> None:
        if began_at < self._succeeded_at:
            return
        self.rows.add(row)
        self.samples += samples
        if began_at >= self._wave_ended_at:
            self._waves, self._wave_ended_at = self._waves + 1, now

    @property
    def is_hopeless(self) -> bool:
        """A function that has succeeded before is given twice as long."""
        waves, rows, samples = (
            each / self._patience for each in (self._waves, len(self.rows), self.samples)
        )
        is_widespread = rows >= ROWS or samples >= SAMPLES_OF_ANY_ROWS
        return waves >= WAVES and samples >= SAMPLES and is_widespread


SIGNAL_SPREAD_S = 0.5
"""A score is held back so long if a signal to the whole job may have ended a process behind it. By
then the worker has the signal too, and stores nothing more."""


@dataclass(slots=True, eq=False)
class _Job:
    part: str | None
    values: list[Any]
    row: int
    may_retry: bool = True
    """After a process's end that no call is known to have caused."""
    answer: asyncio.Future[list[Score]] = field(default_factory=asyncio.Future)


class _Queue:
    """Waiting calls, and the processes that take them while they have under `capacity` samples."""

    def __init__(self, scorers: list[Scorer], capacity: int, order: Load) -> None:
        self._loads, self._capacity, self._order = dict.fromkeys(scorers, 0), capacity, order
        self._waiting: OrderedDict[int, deque[_Job]] = OrderedDict()
        """By row."""
        self._hangs: defaultdict[str | None, Hangs] = defaultdict(Hangs)
        self._tasks: set[asyncio.Task[None]] = set()

    def add(self, job: _Job) -> None:
        self._waiting.setdefault(job.row, deque()).append(job)
        self._dispatch()

    def close(self) -> None:
        self._waiting.clear()
        for task in self._tasks:
            task.cancel()

    def _dispatch(self) -> None:
        while self._waiting:
            free = [
                scorer
                for scorer, load in self._loads.items()
                if load < self._capacity and not scorer.is_worn_out
            ]
            if not free:
                return
            row, jobs = next(iter(self._waiting.items()))
            job = jobs.popleft()
            if not jobs:
                del self._waiting[row]
            if not job.answer.done():
                scorer = min(free, key=self._loads.__getitem__)
                self._loads[scorer] += len(job.values)
                self._tasks.add(task := asyncio.create_task(self._run(scorer, job)))
                task.add_done_callback(self._tasks.discard)

    async def _run(self, scorer: Scorer, job: _Job) -> None:
        try:
            try:
                scores = await self._call(scorer, job)
            finally:
                self._loads[scorer] -= len(job.values)
                self._dispatch()
            if scorer.runs_programs or any(each.failure == "crash" for each in scores):
                await asyncio.sleep(SIGNAL_SPREAD_S)
            if not job.answer.done():
                job.answer.set_result(scores)
        except Exception as error:  # The caller's to deal with.
            if not job.answer.done():
                job.answer.set_exception(error)

    async def _call(self, scorer: Scorer, job: _Job) -> list[Score]:
        result: list[Score] | Score | None = None
        while result is None:
            began_at = time.monotonic()
            try:
                result = await scorer.call(job.part, job.values)
            except Interrupted as interruption:
                if interruption.cause == "unknown":
                    result, job.may_retry = None if job.may_retry else interruption.score, False
        if isinstance(result, Score):
            if result.failure == "timeout":
                self._timed_out(job, began_at, result)
            return [result] * len(job.values)
        if not all(each.failure for each in result):
            self._hangs[job.part].succeeded(time.monotonic())
        return result

    def _timed_out(self, job: _Job, began_at: float, score: Score) -> None:
        """Ends the run if all calls do, since dropping group after group would take hours."""
        if job.row in self._waiting:  # Other rows go first, and show whether this one is to blame.
            self._waiting.move_to_end(job.row)
        hangs = self._hangs[job.part]
        hangs.timed_out(job.row, len(job.values), began_at, time.monotonic())
        if hangs.is_hopeless:
            parts = self._order.config.all_parts()
            name = f"filter {self._order.filter}"
            name = name if job.part is None else f"reward {parts[job.part].fn}"
            raise FatalError(
                f"no sample of {counted(len(hangs.rows), 'row')} was scored: {name} "
                f"{score.detail}, on {hangs.samples} samples in a row"
            )


class RewardPool:
    """Async functions have processes of their own, where no plain call holds them up."""

    def __init__(self, config: RewardConfig, filter: str | None, import_timeout_s: float) -> None:
        self.loaded = Loaded()
        self._order, self._import_timeout_s = Load(config, filter), import_timeout_s
        self._size = config.workers or max(2, min(16, available_cores() // 2))
        self._scorers: list[Scorer] = []
        self._plain = self._async = _Queue([], 0, self._order)

    async def start(self) -> None:
        """Raises InputError if a function cannot be loaded."""
        config, filter = self._order.config, self._order.filter
        functions = {name for name, part in config.all_parts().items() if part.fn}
        if not functions and not filter:
            return
        plain = concurrent = await self._start_scorers()
        self.loaded = plain[0].loaded
        if self.loaded.concurrent and (filter or functions - self.loaded.concurrent):
            concurrent = await self._start_scorers()
        self._plain = _Queue(plain, 1, self._order)
        self._async = _Queue(concurrent, MAX_CONCURRENT, self._order)

    async def _start_scorers(self) -> list[Scorer]:
        scorers = [Scorer(self._order, self._import_timeout_s) for _ in range(self._size)]
        self._scorers += scorers
        starts = (scorer.start() for scorer in scorers)
        for result in await asyncio.gather(*starts, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
        return scorers

    async def call(self, part: str | None, values: list[Any], row: int) -> list[Score]:
        """The call runs to its end even if the caller gives up, so the process stays usable.

        Raises LastingError once it is plain that the function always hangs.
        """
        queue = self._async if part in self.loaded.concurrent else self._plain
        queue.add(job := _Job(part, values, row))
        return await job.answer

    def close(self) -> None:
        self._plain.close()
        self._async.close()
        for scorer in self._scorers:
            scorer.kill()
