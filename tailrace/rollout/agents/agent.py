"""Running a program as an episode: between the users' loop and the worker's, and within limits."""

import asyncio
import copy
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from typing import Any, TypeVar, get_args

from tailrace.core import usercode
from tailrace.core.errors import TailraceError
from tailrace.core.processes import time_limit
from tailrace.core.recipe.config import AgentConfig
from tailrace.core.records import DEFAULT_POLICY, Score, StopReason
from tailrace.core.secrets import guard
from tailrace.rollout.agents.conversation import Conversation, EpisodeResult
from tailrace.rollout.agents.endpoint import Endpoint
from tailrace.rollout.agents.episode import Episode, EpisodeOver, GenerateRequest, Reply
from tailrace.rollout.agents.program import Program
from tailrace.rollout.agents.threads import (
    CURRENT,
    Clock,
    OutOfThreadsError,
    on_users_loop,
    run_on,
    users_loop,
)
from tailrace.rollout.agents.tools import Tools
from tailrace.rollout.readable import plain
from tailrace.rollout.recorder import Answer
from tailrace.rollout.rewards.results import failed, score_of

T = TypeVar("T")


class Agent:
    def __init__(self, program: Program, config: AgentConfig) -> None:
        self.playing = 0
        guard(config.args)
        self._program, self._config, self._endpoint = program, config, Endpoint()

    async def start(self) -> None:
        if self._config.fn:
            await self._endpoint.start()

    async def close(self) -> None:
        await self._endpoint.close()

    async def play(self, conversations: dict[str, Conversation], seed: int) -> EpisodeResult:
        """With one for each policy. Raises what the engine does, which the program never sees."""
        conversation = conversations[DEFAULT_POLICY]
        bridge, item = _Bridge(conversations, self._program.tools), copy.deepcopy(conversation.item)
        clock = bridge.clock
        with self._endpoint.serving(bridge.generate, conversations, clock) as base_url:
            episode = Episode(
                row=item.row,
                prompt=item.prompt,
                messages=copy.deepcopy(item.messages),
                answer=item.answer,
                seed=seed % 2**31,
                tools=copy.deepcopy(conversation.chat.tools_of(item)),
                base_url=base_url,
                _generate=bridge.generate_from_outside,
                _call=bridge.call,
                _fit=bridge.fit,
            )
            running = asyncio.create_task(self._start(episode, clock))
            self.playing += 1
            try:
                await self._wait([running, bridge.fault], clock)
            finally:
                self.playing -= 1
                in_time, clock.has_ended = running.done(), True
                running.cancel()
                await bridge.close()
        if bridge.fault.done():
            raise bridge.fault.result()
        for other in (each for each in conversations.values() if each is not conversation):
            conversation.over = conversation.over or other.over
            conversation.events += other.events
        if any([await each.recorder.retract_unplayed() for each in conversations.values()]):
            conversation.events["diverged"] = 1
        if not in_time:
            conversation.over = conversation.over or "timeout"
        return _concluded(conversation, episode, *(running.result() if in_time else (None, None)))

    async def _wait(self, waited: list[asyncio.Future[Any]], clock: Clock) -> None:
        """For one of these, or until the episode has used up its own time."""

        def is_waiting() -> bool:
            return clock.is_waiting(on_users_loop()) or self._endpoint.is_behind()

        with suppress(TimeoutError):
            async with time_limit(self._config.timeout_s, is_waiting):
                await asyncio.wait(waited, return_when=asyncio.FIRST_COMPLETED)

    async def _start(self, episode: Episode, clock: Clock) -> tuple[Any, BaseException | None]:
        """What the program returns or raises."""
        CURRENT.set(clock)
        with ExitStack() as queued:
            queued.enter_context(clock.doing("queue"))
            return await run_on(users_loop(), self._run(episode, queued.close))

    async def _run(
        self, episode: Episode, on_start: Callable[[], None]
    ) -> tuple[Any, BaseException | None]:
        on_start()
        try:
            return await self._program.run(episode), None
        except OutOfThreadsError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return None, error


def _concluded(
    conversation: Conversation, episode: Episode, result: Any, error: BaseException | None
) -> EpisodeResult:
    if isinstance(error, EpisodeOver):
        reason = error.args[0] if error.args and error.args[0] in get_args(StopReason) else None
        conversation.over, error = conversation.over or reason, None
    result = episode.reward if result is None else result
    score: Score | None = None if result is None else score_of(result)
    # After a limit, an error is only the way in which the agent heard of it.
    if error and not conversation.over:
        conversation.over, score = "error", usercode.failure(error)
    elif not any(conversation.recorder.record.sampled()):
        cause = f"it met the limit {conversation.over}" if conversation.over else "it returned"
        score = failed(f"{cause} before the model had made a token")
    try:
        info = plain(episode.info)
    except ValueError as problem:
        info, score = {}, failed(str(problem))
    return conversation.played(score, info)


class _Bridge:
    """The conversation, for other threads. It is made on the worker's loop."""

    def __init__(self, conversations: dict[str, Conversation], tools: Tools) -> None:
        self.fault: asyncio.Future[TailraceError] = asyncio.Future()
        self._conversations, self._conversation = conversations, conversations[DEFAULT_POLICY]
        self._tools, self.clock = tools, Clock()
        self._loop, self._closed = asyncio.get_running_loop(), False
        self._generating: set[asyncio.Task[Reply]] = set()
        self._calls: Counter[str] = Counter()

    async def generate(
        self, ask: GenerateRequest, on_answer: Callable[[Answer], None] | None = None
    ) -> Reply:
        if self._closed or self.fault.done():
            raise EpisodeOver
        if ask.policy not in self._conversations:
            raise ValueError(
                f"no policy is named {ask.policy!r}; there are {', '.join(self._conversations)}"
            )
        task = asyncio.create_task(self._answer(ask, on_answer))
        self._generating.add(task)
        task.add_done_callback(self._generating.discard)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            if not task.cancelling():
                task.cancel()
            raise
        if task.cancelled():
            raise EpisodeOver
        if isinstance(error := task.exception(), TailraceError):
            raise self._fail(error)
        return task.result()

    async def generate_from_outside(self, ask: GenerateRequest) -> Reply:
        return await self._from_outside(self.generate(ask))

    async def call(self, name: str, arguments: Any) -> str:
        return await self._from_outside(self._call(name, arguments))

    async def fit(self, text: str) -> str:
        async def fit() -> str:
            return self._conversation.fit(text)

        return await self._from_outside(fit())

    async def close(self) -> None:
        """Returns once the tokens that were received are stored."""
        self._closed = True
        for task in self._generating:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*self._generating, return_exceptions=True)

    async def _from_outside(self, work: Coroutine[Any, Any, T]) -> T:
        with self.clock.requesting():
            return await run_on(self._loop, work)

    def _fail(self, error: TailraceError) -> EpisodeOver:
        if not self.fault.done():
            self.fault.set_result(error)
        return EpisodeOver()

    async def _answer(
        self, ask: GenerateRequest, on_answer: Callable[[Answer], None] | None
    ) -> Reply:
        with self.clock.doing("answer"):
            reply = await self._conversations[ask.policy].generate(ask, on_answer)
        self.clock.note_answer()
        return reply

    async def _call(self, name: str, arguments: Any) -> str:
        conversation, recorder = self._conversation, self._conversation.recorder
        if self._closed:
            raise EpisodeOver
        call = json.dumps([name, arguments], sort_keys=True, default=repr)
        self._calls[call] += 1
        conversation.events["tool_call"] += 1
        key = f"{hashlib.sha256(call.encode()).hexdigest()[:24]}-{self._calls[call]}"
        if key not in recorder.record.results:
            events: Counter[str] = Counter()
            CURRENT.set(self.clock)
            try:
                calling = self._tools.call(name, arguments, events, self.clock)
                result = await run_on(users_loop(), calling)
            except TailraceError as error:
                raise self._fail(error) from None
            if self._closed:
                raise EpisodeOver
            conversation.events.update(events)
            with self.clock.doing("queue"):
                await recorder.remember(key, result)
        return recorder.record.results[key]
