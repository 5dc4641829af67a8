"""The parent's end of one reward process: starting it, timing its calls and killing it."""

import asyncio
import contextlib
import itertools
import os
import pickle
import socket
import subprocess
import sys
import time
from typing import Any, Literal

from tailrace.core.errors import InputError, KilledError
from tailrace.core.pipes import AsyncPipe
from tailrace.core.processes import STOP_SIGNALS, describe_exit, kill_descendants, time_limit
from tailrace.core.records import Score
from tailrace.rollout.rewards.process import (
    NOTHING,
    TAILRACE,
    Call,
    Cancel,
    Load,
    Loaded,
    Returned,
    Running,
)

MAX_CONCURRENT = 64
"""Samples that one process has under way, of async functions."""
BLOCKED_S = 0.25
"""Longer than a step of a healthy coroutine."""
FROZEN_S = 60.0
"""Beyond the limits of all its calls, after which a process counts as frozen."""


class Interrupted(Exception):
    """The process ended under a call that was not running just then, and may be made again."""

    def __init__(self, cause: Literal["another call", "unknown"], score: Score) -> None:
        self.cause, self.score = cause, score


class _Process:
    def __init__(self, pipe: AsyncPipe[Any], theirs: socket.socket) -> None:
        self.pipe = pipe
        self.calls: dict[int, asyncio.Future[list[Score] | None]] = {}
        """Those under way. They get None if the process ends."""
        self.answered: dict[int, float] = {}
        """For a call under way, when an earlier call was last answered."""
        self.expired: dict[int, float] = {}
        """When each call that timed out did."""
        self.abandoned = 0
        """Async calls that timed out. What they started may run on until the process ends."""
        self.runs_programs = False
        self.ending = ""
        self.culprit: int | None = None
        """The call that was running when it ended."""
        shared = os.memfd_create("reward")
        try:
            self.running = Running(shared)
            arguments = map(str, [theirs.fileno(), shared, os.getpid()])
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "tailrace.rollout.rewards.process", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), shared],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
        finally:
            os.close(shared)

    async def read(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                returned: Returned = await self.pipe.receive()
                self.runs_programs = returned.ran_programs
                if (answer := self.calls.get(returned.number)) and not answer.done():
                    answer.set_result(returned.scores)
                    later = (each for each in self.calls if each > returned.number)
                    self.answered |= dict.fromkeys(later, time.monotonic())
        self.kill()

    async def answer(self, number: int, limit_s: float) -> list[Score] | None:
        """Raises TimeoutError once the call has had this much time of its own.

        That is not the time for which another call, or Tailrace, keeps the process busy. And it
        begins anew whenever an earlier call is answered: a server or a semaphore that takes few
        at a time makes this one wait only because it was sent along with those.

        For the same reason, calls that are overdue together end oldest first: one, and after each
        further period without an answer twice as many.
        """

        def is_held_up() -> bool:
            running = self.running.call
            return running == TAILRACE or (running != number and running in self.calls)

        left_s, ending = limit_s, 1
        while True:
            try:
                async with time_limit(left_s, is_held_up):
                    return await asyncio.shield(self.calls[number])
            except TimeoutError:
                if self.calls[number].done():
                    return self.calls[number].result()
                now = time.monotonic()
                if number in self.answered:
                    left_s, ending = max(0.01, limit_s - (now - self.answered.pop(number))), 1
                    continue
                just_ended = (n for n, at in self.expired.items() if now - at < limit_s / 2)
                ahead = sum(each < number for each in {*self.calls, *just_ended})
                if ahead < ending or self.running.call == number:
                    self.expired[number] = now
                    raise
                left_s, ending = limit_s, 2 * ending

    async def is_blocked(self, number: int) -> bool:
        """Whether its event loop is stuck in this call, or in one that was given up."""
        running = self.running.call
        if running in (NOTHING, TAILRACE) or running in self.calls.keys() - {number}:
            return False
        await asyncio.sleep(BLOCKED_S)
        return self.running.call == running

    def kill(self) -> None:
        """Ends it and all that it started."""
        if self.ending:
            return
        self.culprit = self.running.call if self.running.call in self.calls else None
        if self.popen.poll() is None:
            kill_descendants(self.popen.pid)
            self.popen.kill()
        self.pipe.close()
        self.ending = describe_exit(self.popen.wait())
        for answer in self.calls.values():
            if not answer.done():
                answer.set_result(None)


class Scorer:
    """One process, started when first needed and again after it was killed."""

    def __init__(self, order: Load, import_timeout_s: float) -> None:
        self.loaded = Loaded()
        self._order, self._import_timeout_s = order, import_timeout_s
        self._process: _Process | None = None
        self._starting, self._numbers = asyncio.Lock(), itertools.count(1)
        self._reader: asyncio.Task[None] | None = None

    @property
    def is_worn_out(self) -> bool:
        """It should get no more calls until it is idle, which is when it is replaced."""
        process = self._process
        return bool(process and not process.ending and process.abandoned >= MAX_CONCURRENT)

    @property
    def runs_programs(self) -> bool:
        """Whether a function has started other processes, which a stop signal would end."""
        return bool(self._process and self._process.runs_programs)

    async def start(self) -> _Process:
        """Raises InputError if a function cannot be loaded."""
        async with self._starting:
            process = self._process
            if process and not process.ending and process.popen.poll() is None:
                return process
            try:
                return await self._launch()
            except KilledError:
                return await self._launch()

    async def _launch(self) -> _Process:
        self.kill()
        ours, theirs = socket.socketpair()
        with theirs:
            pipe: AsyncPipe[Any] = await AsyncPipe.open(ours, Loaded | Returned)
            process = self._process = _Process(pipe, theirs)
        pipe.send(self._order)
        names = [*(each.fn for each in self._order.config.all_parts().values()), self._order.filter]
        importing = f"reward.fn: importing {', '.join(filter(None, names))}"
        try:
            async with time_limit(self._import_timeout_s):
                self.loaded = await pipe.receive()
        except TimeoutError:
            process.kill()
            limit = f"{self._import_timeout_s:g} s (run.stall_timeout_s)"
            raise InputError(f"{importing} took over {limit}") from None
        except EOFError:
            process.kill()
            # A signal to stop the job can come before the process is ready to outlast it.
            kind = KilledError if -process.popen.returncode in STOP_SIGNALS else InputError
            raise kind(f"{importing} {process.ending}") from None
        if self.loaded.failure:
            process.kill()
            raise self.loaded.failure.error()
        self._reader = asyncio.create_task(process.read())
        return process

    async def call(self, part: str | None, values: list[Any]) -> list[Score] | Score:
        """One score if the call hung or crashed. Raises Interrupted."""
        process, number = await self.start(), next(self._numbers)
        process.pipe.send(Call(number, part, list(map(pickle.dumps, values))))
        process.calls[number] = asyncio.Future()
        try:
            return await self._await(process, number, len(values), part in self.loaded.concurrent)
        finally:
            del process.calls[number]
            process.answered.pop(number, None)
            if process.abandoned and not process.calls:
                process.kill()

    async def _await(
        self, process: _Process, number: int, count: int, is_async: bool
    ) -> list[Score] | Score:
        each_s = self._order.config.timeout_s
        longest_s = each_s * (count + MAX_CONCURRENT * is_async) + FROZEN_S
        try:
            async with time_limit(longest_s):
                scores = await process.answer(number, each_s * count)
        except TimeoutError:
            each = f" for each of {count} samples" * (count > 1)
            detail = f"timed out after {each_s:g} s{each} (reward.timeout_s)"
            score = Score(None, failure="timeout", detail=detail)
            if is_async and not await process.is_blocked(number):
                process.pipe.send(Cancel(number))
                process.abandoned += 1
                return score
            process.kill()
            if process.culprit == number:
                return score
            raise Interrupted("unknown", score) from None
        if scores is not None:
            return scores
        score = Score(None, failure="crash", detail=f"its process {process.ending}")
        if process.culprit == number:
            return score
        raise Interrupted("another call" if process.culprit else "unknown", score)

    def kill(self) -> None:
        if self._reader:
            self._reader.cancel()
        if self._process:
            self._process.kill()
