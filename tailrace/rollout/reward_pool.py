"""Rewards run in processes that can be killed, so none can hang or crash the worker."""

import asyncio
import json
import os
import socket
import subprocess
import sys

from msgspec.structs import replace

from tailrace.core.config import RewardConfig
from tailrace.core.errors import InputError, LastingError
from tailrace.core.pipes import AsyncPipe
from tailrace.core.processes import available_cores, describe_exit, kill_descendants
from tailrace.core.records import Sample, Score
from tailrace.rollout.reward_process import Call, Loaded, Returned

IMPORT_TIMEOUT_S = 120.0
# Rows that may time out with no score in between: before the first score, and after it.
STUCK_ROWS_AT_START, STUCK_ROWS = 4, 8


class _Scorer:
    """One process, started when first needed and again after it was killed."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._process: subprocess.Popen[bytes] | None = None

    async def start(self) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        self.kill()
        ours, theirs = socket.socketpair()
        self._pipe: AsyncPipe[Loaded | Returned] = await AsyncPipe.open(ours, Loaded | Returned)
        arguments = [self._name, str(theirs.fileno()), str(os.getpid())]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tailrace.rollout.reward_process", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
        try:
            loaded = await asyncio.wait_for(self._pipe.receive(), IMPORT_TIMEOUT_S)
        except TimeoutError:
            problem = f"took over {IMPORT_TIMEOUT_S:g} s"
            raise InputError(f"reward.fn: importing {self._name} {problem}") from None
        except EOFError:
            raise InputError(f"reward.fn: importing {self._name} {self.kill()}") from None
        if isinstance(loaded, Loaded) and loaded.failure:
            raise loaded.failure.error()

    async def score(self, sample: Sample, timeout_s: float) -> Score:
        await self.start()
        self._pipe.send(Call(sample.text, sample.tokens, sample.finished, json.dumps(sample.row)))
        try:
            returned = await asyncio.wait_for(self._pipe.receive(), timeout_s)
        except TimeoutError:
            self.kill()
            detail = f"timed out after {timeout_s:g} s (reward.timeout_s)"
            return Score(None, failure="timeout", detail=detail)
        except EOFError:
            return Score(None, failure="crash", detail=f"its process {self.kill()}")
        assert isinstance(returned, Returned)
        return returned.score

    def kill(self) -> str:
        """Ends the process and all that it started. Returns how it ended."""
        if self._process is None:
            return ""
        process, self._process = self._process, None
        if process.poll() is None:
            kill_descendants(process.pid)
            process.kill()
        self._pipe.close()
        return describe_exit(process.wait())


class RewardPool:
    def __init__(self, config: RewardConfig) -> None:
        self.pending = self.scored = 0
        self._config = config
        size = config.workers or max(2, min(16, available_cores() // 2))
        self._scorers = [_Scorer(config.fn) for _ in range(size)]
        self._idle: asyncio.Queue[_Scorer] = asyncio.Queue()
        self._stuck_rows: set[int] = set()
        self._stuck_limit = STUCK_ROWS_AT_START

    async def start(self) -> None:
        """Raises InputError if the function cannot be loaded."""
        starts = (scorer.start() for scorer in self._scorers)
        for error in await asyncio.gather(*starts, return_exceptions=True):
            if error:
                raise error
        for scorer in self._scorers:
            self._idle.put_nowait(scorer)

    async def score(self, sample: Sample, row: int) -> Score:
        """A call that fails gives a score without a reward, which names function and row."""
        self.pending += 1
        try:
            score = await self._call(sample)
        finally:
            self.pending -= 1
        self.scored += 1
        if score.failure is None:
            self._stuck_rows, self._stuck_limit = set(), STUCK_ROWS
            return score
        detail = f"reward {self._config.fn} failed on row {row}: {score.detail}"
        # Reaching the limit on drops by timeouts alone would take most of an hour.
        if score.failure == "timeout":
            self._stuck_rows.add(row)
            if len(self._stuck_rows) >= self._stuck_limit:
                raise LastingError(
                    f"no sample of {len(self._stuck_rows)} rows was scored: {detail}"
                )
        return replace(score, detail=detail)

    async def _call(self, sample: Sample) -> Score:
        scorer = await self._idle.get()
        # The call runs to its end even if the caller gives up, so that the process stays usable.
        call = asyncio.create_task(scorer.score(sample, self._config.timeout_s))
        call.add_done_callback(lambda _: self._idle.put_nowait(scorer))
        return await asyncio.shield(call)

    def close(self) -> None:
        for scorer in self._scorers:
            scorer.kill()
