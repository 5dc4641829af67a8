"""Running the user's program for one episode, within its time limit.

The program runs on the users' event loop, and the episode's conversations on the worker's.
"""

import asyncio
import copy
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, get_args

from tailrace.core import usercode
from tailrace.core.errors import FatalError, TailraceError
from tailrace.core.processes import time_limit
from tailrace.core.recipe.agent import AgentConfig
from tailrace.core.records import IMAGE_MARK, Score, StopReason, image_mark
from tailrace.core.secrets import guard
from tailrace.models.processor import Processor
from tailrace.rollout.agents import threads
from tailrace.rollout.agents.content import as_content
from tailrace.rollout.agents.conversation import Conversation, EpisodeResult
from tailrace.rollout.agents.endpoint import Endpoint
from tailrace.rollout.agents.episode import (
    Content,
    Episode,
    EpisodeOver,
    GenerateRequest,
    Reply,
    ScoringError,
    Tool,
)
from tailrace.rollout.agents.program import Program
from tailrace.rollout.agents.threads import CURRENT_CLOCK, EpisodeClock, run_on, users_loop
from tailrace.rollout.agents.tools import Tools
from tailrace.rollout.data.messages import is_image, marked, with_names
from tailrace.rollout.environments.server import ServerLostError
from tailrace.rollout.images import Images
from tailrace.rollout.readable import plain
from tailrace.rollout.recorder import Answer
from tailrace.rollout.rewards.styles import failed, score_of

T = TypeVar("T")
CLOSE_S = 5.0


class Agent:
    """Runs episodes with the recipe's program. `playing` counts those that are under way."""

    def __init__(
        self,
        program: Program,
        config: AgentConfig,
        images: Images,
        processors: Mapping[str, Processor],
    ) -> None:
        """`processors` has that of each policy that can be shown images."""
        self.playing, self._images, self._processors = 0, images, processors
        guard(config.args)
        self._program, self._config, self._endpoint = program, config, Endpoint()
        self._lost = 0
        """Episodes that lost a server. They have no outcome, so the next one reports them."""

    async def start(self) -> None:
        if self._program.uses_endpoint:
            await self._endpoint.start()

    async def close(self) -> None:
        await self._endpoint.close()
        with suppress(TimeoutError):  # The user's code may have hung that loop.
            await asyncio.wait_for(run_on(users_loop(), self._program.close()), CLOSE_S)

    async def play(
        self, conversations: dict[str, Conversation], seed: int, until_scored: ExitStack
    ) -> EpisodeResult:
        """Runs one episode, given a conversation for each policy; the first is the main one.

        Raises the errors of the engine and of servers, which the program never sees.
        """
        main, *others = conversations.values()
        for other in others:
            other.row_template_args = {}  # They are meant for the main policy's template.
        bridge = _Bridge(conversations, self._program.tools, self._images, self._processors)
        item, clock = copy.deepcopy(main.item), bridge.clock
        messages = [
            e | {"content": await self._images.for_agent(e["content"])} for e in item.messages
        ]
        with self._endpoint.serving(bridge.generate, conversations, clock) as base_url:
            episode = Episode(
                row=item.row,
                prompt=copy.deepcopy(messages) if item.images else item.prompt,
                messages=copy.deepcopy(messages),
                answer=item.answer,
                seed=seed % 2**31,
                tools=copy.deepcopy(main.chat.tools_of(item)),
                base_url=base_url,
                _generate=partial(bridge.on_worker_loop, bridge.generate),
                _call=partial(bridge.on_worker_loop, bridge.call),
                _fit=partial(bridge.on_worker_loop, bridge.fit),
                until_scored=until_scored,
            )
            running = asyncio.create_task(self._run(episode, clock))
            self.playing += 1
            try:
                await self._wait([running, bridge.fault], clock)
            finally:
                self.playing -= 1
                in_time, clock.has_ended = running.done(), True
                running.cancel()
                await bridge.close()
        fault: BaseException | None = running.exception() if in_time else None
        if fault := bridge.fault.result() if bridge.fault.done() else fault:
            self._lost += isinstance(fault, ServerLostError)
            raise fault
        main.events += episode.events + Counter(server_lost=self._lost)
        self._lost = 0
        for other in others:
            main.ended_by = main.ended_by or other.ended_by
            main.events += other.events
        if any([await each.recorder.retract_unplayed() for each in conversations.values()]):
            main.events["diverged"] = 1
        if not in_time:
            main.ended_by = main.ended_by or "timeout"
        result, error = running.result() if in_time else (None, None)
        if episode.environment is not None and (not error or isinstance(error, EpisodeOver)):
            result, error = await self._finish(episode)
        return _conclude(main, episode, result, error, self._program.uses_endpoint)

    async def _finish(self, episode: Episode) -> tuple[Any, BaseException | None]:
        """Gives the program's `finish` a time limit of its own, and returns as `_run` does."""

        async def finish() -> tuple[Any, BaseException | None]:
            try:
                return await self._program.finish(episode), None
            except FatalError:
                raise
            except (Exception, SystemExit) as error:
                return None, error

        try:
            async with time_limit(limit_s := self._config.timeout_s):
                return await run_on(users_loop(), finish())
        except TimeoutError:
            return None, ScoringError(f"its reward took over {limit_s:g} s (agent.timeout_s)")

    async def _wait(self, waited: list[asyncio.Future[Any]], clock: EpisodeClock) -> None:
        """Waits for one of the futures, or until the episode has used up `agent.timeout_s`."""

        def is_waiting() -> bool:
            return clock.is_waiting(threads.clock_on_users_loop()) or self._endpoint.is_behind()

        with suppress(TimeoutError):
            async with time_limit(self._config.timeout_s, is_waiting):
                await asyncio.wait(waited, return_when=asyncio.FIRST_COMPLETED)

    async def _run(self, episode: Episode, clock: EpisodeClock) -> tuple[Any, BaseException | None]:
        """Runs the program on the users' loop. Returns its result, and what it raised."""

        async def run() -> tuple[Any, BaseException | None]:
            queued.close()
            try:
                for server in self._program.servers:
                    await server.ready()
                return await self._program.run(episode), None
            except (FatalError, ServerLostError):
                raise
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                return None, error

        CURRENT_CLOCK.set(clock)
        with ExitStack() as queued:
            queued.enter_context(clock.doing("queue"))
            return await run_on(users_loop(), run())


def _conclude(
    conversation: Conversation,
    episode: Episode,
    result: Any,
    error: BaseException | None,
    has_client: bool,
) -> EpisodeResult:
    """Makes the episode's result from what its program returned or raised.

    A program that `has_client` learns of a limit through an error of that client's, of any type.
    """
    if isinstance(error, EpisodeOver):
        reason = error.args[0] if error.args and error.args[0] in get_args(StopReason) else None
        conversation.ended_by, error = conversation.ended_by or reason, None
    result = episode.reward if result is None else result
    score: Score | None = None if result is None else score_of(result)
    is_excused = has_client and conversation.ended_by and not isinstance(error, ScoringError)
    if error and not is_excused:
        conversation.ended_by, score = "error", usercode.failure(error)
    elif not any(conversation.recorder.record.sampled()):
        limit = conversation.ended_by
        cause = f"it met the limit {limit}" if limit else "it returned"
        score = failed(f"{cause} before the model had made a token")
    try:
        info = plain(episode.info)
    except ValueError as problem:
        info, score = {}, failed(str(problem))
    return conversation.result(score, info, episode.environment)


def _marked_message(message: Any, images: list[Any], processor: Processor | None) -> Any:
    """The message with text as its content, whose images are added to `images`."""
    content = message.get("content")
    if isinstance(content, str) and not processor:
        return message
    if isinstance(content, list) or is_image(content):
        content = marked(content if isinstance(content, list) else [content], images)
    # Only the model itself may write its placeholder, which is then an ordinary token.
    if processor and isinstance(content, str) and message.get("role") != "assistant":
        for own in (processor.mark, processor.placeholder):
            content = content.replace(own, f"{own[0]} {own[1:]}")
    return message | {"content": content}


class _Bridge:
    """Serves a program's requests on the worker's event loop, where it must be created.

    An error of Tailrace's is put in `fault`, and the program sees only EpisodeOver.
    """

    def __init__(
        self,
        conversations: dict[str, Conversation],
        tools: Tools,
        images: Images,
        processors: Mapping[str, Processor],
    ) -> None:
        self._images, self._processors = images, processors
        self.fault: asyncio.Future[TailraceError] = asyncio.Future()
        self._conversations, self._main = conversations, next(iter(conversations.values()))
        self._tools, self.clock = tools, EpisodeClock()
        self._loop, self._closed = asyncio.get_running_loop(), False
        self._generating: set[asyncio.Task[Reply]] = set()
        self._calls: Counter[str] = Counter()

    async def on_worker_loop(self, method: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        """Runs one of the methods below for a caller on another thread."""
        with self.clock.in_request():
            return await run_on(self._loop, method(*args))

    async def generate(
        self, request: GenerateRequest, on_answer: Callable[[Answer], None] | None = None
    ) -> Reply:
        async def answer() -> Reply:
            with self.clock.doing("queue"):
                prepared = replace(request, prompt=await self._with_marks(request))
            with self.clock.doing("answer"):
                reply = await self._conversations[request.policy].generate(prepared, on_answer)
            self.clock.note_answer()
            return reply

        if self._closed or self.fault.done():
            raise EpisodeOver
        if request.policy not in self._conversations:
            names = ", ".join(self._conversations)
            raise ValueError(f"no policy is named {request.policy!r}; there are {names}")
        task = asyncio.create_task(answer())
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

    async def _with_marks(self, request: GenerateRequest) -> Any:
        """The request's prompt, with its images stored and marked. May raise ValueError."""
        prompt, processor = request.prompt, self._processors.get(request.policy)
        if not (isinstance(prompt, list) and all(isinstance(each, dict) for each in prompt)):
            return prompt
        images: list[Any] = []
        messages = [_marked_message(each, images, processor) for each in prompt]
        if not images:
            return messages
        if processor is None:
            raise ValueError("the prompt has an image, and the model or its engine takes only text")
        names = await self._images.add(images, processor)
        messages = [
            each | {"content": with_names(text, names)}
            if isinstance(text := each.get("content"), str)
            else each
            for each in messages
        ]
        # The row's prompt may be text, which the program was given as a message.
        return self._main.item.prompt if messages == self._main.item.messages else messages

    async def _stored(self, content: Content) -> str:
        """The text of a result or an observation, with its images stored and marked."""
        if isinstance(content, str):
            return content
        images: list[Any] = []
        text = marked(content, images)
        with self.clock.doing("queue"):
            return with_names(text, await self._images.add(images, None))

    async def call(self, name: str, arguments: Any, own: Mapping[str, Tool]) -> Content:
        """Runs a tool, unless it is a shared one whose result is stored from before a restart."""
        if self._closed:
            raise EpisodeOver
        recorder = self._main.recorder
        call = json.dumps([name, arguments], sort_keys=True, default=repr)
        self._calls[call] += 1
        self._main.events["tool_call"] += 1
        key = f"{hashlib.sha256(call.encode()).hexdigest()[:24]}-{self._calls[call]}"
        if (result := recorder.record.results.get(key)) is None:
            result = await self._run_tool(name, arguments, own)
            if name not in own:
                with self.clock.doing("queue"):
                    await recorder.remember(key, result)
        if isinstance(result, str):
            return result
        if not result:
            raise self._main.end("stop")
        return await self._shown(
            "".join(image_mark(e) if n % 2 else e for n, e in enumerate(result))
        )

    async def _run_tool(
        self, name: str, arguments: Any, own: Mapping[str, Tool]
    ) -> str | list[str]:
        """The result as it is stored: text, or texts and names of images in turn.

        An empty list says that the tool has ended the episode.
        """
        events: Counter[str] = Counter()
        CURRENT_CLOCK.set(self.clock)
        try:
            calling = self._tools.call(name, arguments, own, events, self.clock)
            pieces = IMAGE_MARK.split(await self._stored(await run_on(users_loop(), calling)))
        except EpisodeOver:
            pieces = []
        except TailraceError as error:
            raise self._fail(error) from None
        if self._closed:
            raise EpisodeOver
        self._main.events.update(events)
        return pieces[0] if len(pieces) == 1 else pieces

    async def fit(self, given: Any) -> Content:
        try:
            text = await self._stored(as_content(given, "the observation"))
        except TailraceError as error:
            raise self._fail(error) from None
        return await self._shown(self._main.fit(text))

    async def _shown(self, text: str) -> Content:
        try:
            with self.clock.doing("queue"):
                return await self._images.for_agent(text)
        except TailraceError as error:
            raise self._fail(error) from None

    async def close(self) -> None:
        """Stops all generation, and returns once the tokens that were received are stored."""
        self._closed = True
        for task in self._generating:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*self._generating, return_exceptions=True)

    def _fail(self, error: TailraceError) -> EpisodeOver:
        if not self.fault.done():
            self.fault.set_result(error)
        return EpisodeOver()
