"""The parent's side of one reward process: starting it, timing its calls and killing it."""

import asyncio
import contextlib
import itertools
import os
import pickle
import socket
import subprocess
import sys
import time
from typing import Any

from tailrace.core import processes
from tailrace.core.errors import InputError, KilledError
from tailrace.core.objects.pickles import shown
from tailrace.core.records import Score
from tailrace.rollout.rewards import process as child

MAX_CONCURRENT = 64
"""The samples that one process may have under way for async functions."""
BLOCKED_S = 0.25
"""A coroutine that holds the event loop for this long is taken to be stuck."""
FROZEN_S = 60.0
"""A process counts as frozen once it is this far past the time limits of all its calls."""


class Interrupted(Exception):
    """The process ended while this call was waiting in it, so the call may be made again."""

    def __init__(self, score: Score, is_cause_known: bool) -> None:
        self.score, self.is_cause_known = score, is_cause_known


class ProcessHandle:
    """The pool's handle on one reward process, which it starts again whenever it has ended."""

    def __init__(self, load: child.LoadFunctions, import_timeout_s: float) -> None:
        self.loaded = child.Loaded()
        self._load, self._import_timeout_s = load, import_timeout_s
        self._process: _Incarnation | None = None
        self._starting, self._numbers = asyncio.Lock(), itertools.count(1)
        self._reader: asyncio.Task[None] | None = None

    @property
    def needs_replacing(self) -> bool:
        """Whether it has abandoned too many calls. It gets no more, and is killed once idle."""
        process = self._process
        return bool(process and not process.ending and process.abandoned >= MAX_CONCURRENT)

    @property
    def runs_programs(self) -> bool:
        """Whether a function has started other processes, which a stop signal would end."""
        return bool(self._process and self._process.runs_programs)

    async def start(self) -> "_Incarnation":
        """Starts the process unless it is alive. Raises InputError if a function cannot load."""
        async with self._starting:
            process = self._process
            if process and not process.ending and process.popen.poll() is None:
                return process
            try:
                return await self._launch()
            except KilledError:
                return await self._launch()

    async def _launch(self) -> "_Incarnation":
        self.kill()
        ours, theirs = socket.socketpair()
        with theirs:
            pipe: processes.AsyncPipe[Any] = await processes.AsyncPipe.open(
                ours, child.Loaded | child.CallResult
            )
            process = self._process = _Incarnation(pipe, theirs)
        pipe.send(self._load)
        names = [*(each.fn for each in self._load.config.all_parts().values()), self._load.filter]
        importing = f"reward.fn: importing {', '.join(map(shown, filter(None, names)))}"
        try:
            async with processes.time_limit(self._import_timeout_s):
                self.loaded = await pipe.receive()
        except TimeoutError:
            process.kill()
            limit = f"{self._import_timeout_s:g} s (run.stall_timeout_s)"
            raise InputError(f"{importing} took over {limit}") from None
        except EOFError:
            process.kill()
            # A signal to stop the job can come before the process has begun to ignore it.
            kind = (
                KilledError if -process.popen.returncode in processes.STOP_SIGNALS else InputError
            )
            raise kind(f"{importing} {process.ending}") from None
        if self.loaded.failure:
            process.kill()
            raise self.loaded.failure.error()
        self._reader = asyncio.create_task(process.read())
        return process

    async def call(self, part: str | None, values: list[Any]) -> list[Score] | Score:
        """Returns the scores, or one failure if the call hung or crashed. Raises Interrupted."""
        process, number = await self.start(), next(self._numbers)
        process.pipe.send(child.Call(number, part, list(map(pickle.dumps, values))))
        process.calls[number] = asyncio.Future()
        try:
            return await self._wait(process, number, len(values), part in self.loaded.concurrent)
        finally:
            del process.calls[number]
            process.answered.pop(number, None)
            if process.abandoned and not process.calls:
                process.kill()

    async def _wait(
        self, process: "_Incarnation", number: int, count: int, is_async: bool
    ) -> list[Score] | Score:
        each_s = self._load.config.timeout_s
        longest_s = each_s * (count + MAX_CONCURRENT * is_async) + FROZEN_S
        try:
            async with processes.time_limit(longest_s):
                scores = await process.answer(number, each_s * count)
        except TimeoutError:
            each = f" for each of {count} samples" * (count > 1)
            detail = f"timed out after {each_s:g} s{each} (reward.timeout_s)"
            score = Score(None, failure="timeout", detail=detail)
            if is_async and not await process.is_blocked(number):
                process.pipe.send(child.Cancel(number))
                process.abandoned += 1
                return score
            process.kill()
        else:
            if scores is not None:
                return scores
            score = Score(None, failure="crash", detail=f"its process {process.ending}")
        if process.culprit == number:
            return score
        raise Interrupted(score, is_cause_known=score.failure == "crash" and bool(process.culprit))

    def kill(self) -> None:
        if self._reader:
            self._reader.cancel()
        if self._process:
            self._process.kill()


class _Incarnation:
    """A reward process from its start to its end, with the calls that are under way in it."""

    def __init__(self, pipe: processes.AsyncPipe[Any], theirs: socket.socket) -> None:
        self.pipe = pipe
        self.calls: dict[int, asyncio.Future[list[Score] | None]] = {}
        """The calls under way, by number. They get None if the process ends."""
        self.answered: dict[int, float] = {}
        """For a call under way, when an earlier call was last answered."""
        self.expired: dict[int, float] = {}
        """For a call that timed out, when it did."""
        self.abandoned = 0
        """Async calls that timed out. What they started may run on until the process ends."""
        self.runs_programs = False
        self.ending = ""
        """How the process ended, in words; empty while it lives."""
        self.culprit: int | None = None
        """The call that was running when the process ended."""
        shared = os.memfd_create("reward")
        try:
            self.running = child.RunningCall(shared)
            arguments = map(str, [theirs.fileno(), shared, os.getpid()])
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-m", child.__name__, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), shared],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
        finally:
            os.close(shared)

    async def read(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                returned = await self.pipe.receive()
                self.runs_programs = returned.ran_programs
                if (answer := self.calls.get(returned.number)) and not answer.done():
                    answer.set_result(returned.scores)
                    later = (each for each in self.calls if each > returned.number)
                    self.answered |= dict.fromkeys(later, time.monotonic())
        self.kill()

    async def answer(self, number: int, limit_s: float) -> list[Score] | None:
        """Waits for a call's scores. Raises TimeoutError once the call has used up `limit_s`.

        Time in which another call or Tailrace holds the process does not count. The limit starts
        again whenever an earlier call is answered, since this one may have been queued behind it at
        a server or a semaphore. For the same reason, calls that are overdue together time out
        oldest first: one, and then twice as many after each further period without an answer.
        """

        def is_held_up() -> bool:
            running = self.running.call
            return running == child.TAILRACE or (running != number and running in self.calls)

        left_s, quota = limit_s, 1
        while True:
            try:
                async with processes.time_limit(left_s, is_held_up):
                    return await asyncio.shield(self.calls[number])
            except TimeoutError:
                if self.calls[number].done():
                    return self.calls[number].result()
                now = time.monotonic()
                if number in self.answered:
                    left_s, quota = max(0.01, limit_s - (now - self.answered.pop(number))), 1
                    continue
                just_ended = (n for n, at in self.expired.items() if now - at < limit_s / 2)
                ahead = sum(each < number for each in {*self.calls, *just_ended})
                if ahead < quota or self.running.call == number:
                    self.expired[number] = now
                    raise
                left_s, quota = limit_s, 2 * quota

    async def is_blocked(self, number: int) -> bool:
        """Whether the process's event loop is stuck in this call, or in an abandoned one."""
        running = self.running.call
        if running in (child.NOTHING, child.TAILRACE) or running in self.calls.keys() - {number}:
            return False
        await asyncio.sleep(BLOCKED_S)
        return self.running.call == running

    def kill(self) -> None:
        """Kills the process and all that it started."""
        if self.ending:
            return
        self.culprit = self.running.call if self.running.call in self.calls else None
        if self.popen.poll() is None:
            processes.kill_descendants(self.popen.pid)
            self.popen.kill()
        self.pipe.close()
        self.ending = processes.describe_exit(self.popen.wait())
        for answer in self.calls.values():
            if not answer.done():
                answer.set_result(None)
