"""The servers that episodes depend on: noticing that one is lost, and connecting to it again.

A lost server is not the model's fault, so its episodes get no reward. They raise ServerLostError,
and their groups are played again from the stored tokens, as after a failed request to an engine.
"""

import asyncio
import contextvars
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from tailrace.core.errors import FatalError, InputError, TailraceError, describe, shorten
from tailrace.core.processes import time_limit
from tailrace.core.recipe.agent import AgentConfig
from tailrace.core.secrets import redact, without_credentials
from tailrace.engines.protocol import RequestError
from tailrace.rollout.agents.threads import CURRENT_CLOCK

T = TypeVar("T")
CONNECT_S = 120.0
"""The time for one attempt to connect. A command may first have to download its server."""
PROBE_S = 10.0
RETRY_S = 0.5


class ServerLostError(RequestError):
    """A server died or stopped answering while an episode depended on it."""


class Server(ABC):
    """One server. It is used only on the users' event loop, and connects when it is first needed.

    `key` is the recipe's key that names it, and `name` is for messages.
    """

    def __init__(self, key: str, name: str, config: AgentConfig) -> None:
        self.name, self.config = f"{key}: {without_credentials(name)}", config
        self.cause = "it has not answered"
        """Why it was lost, or why the last attempt to connect failed."""
        self.was_lost = False
        self._loss: asyncio.Future[None] | None = None
        """Is done once the present connection is lost. None while there is no connection."""
        self._connecting: asyncio.Task[None] | None = None
        self._probing: asyncio.Task[None] | None = None

    @abstractmethod
    async def connect(self) -> None: ...

    @abstractmethod
    async def disconnect(self) -> None:
        """Frees what `connect` took, even if that failed or was not called."""

    async def probe(self) -> None:  # noqa: B027 - a server need not have a way to be asked
        """Asks a question that a sound server answers at once."""

    @property
    def is_up(self) -> bool:
        return self._loss is not None

    def keep_connecting(self) -> asyncio.Task[None]:
        """Starts to connect if the server is down. The task ends when it is up."""
        if self._connecting is None or (self._connecting.done() and not self.is_up):
            self._connecting = in_background(self._connect_until_up())
        return self._connecting

    async def ready(self) -> None:
        """Waits until the server is up. Raises FatalError after `agent.server_timeout_s`."""
        try:
            with waiting():
                async with time_limit(self.config.server_timeout_s):
                    while not self.is_up:
                        await asyncio.shield(self.keep_connecting())
        except TimeoutError:
            raise self.given_up() from None

    async def open(self) -> None:
        """Makes one attempt to connect."""
        await self.disconnect()
        async with time_limit(CONNECT_S):
            await self.connect()
        self._loss = asyncio.Future()

    async def close(self) -> None:
        if self._connecting:
            self._connecting.cancel()
        self._loss = None
        await self.disconnect()

    async def unless_lost(self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits the work. Raises ServerLostError if the server is down, or is lost meanwhile."""
        if (loss := self._loss) is None:
            work.close()
            raise self.lose(self.cause)
        task = asyncio.create_task(work)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            either: list[asyncio.Future[Any]] = [task, loss]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
        if loss.done():
            raise self.lose_episode(self.cause)
        return task.result()

    async def check(self) -> None:
        """Tells whether a failed call was the server's fault, by raising ServerLostError."""
        if self.is_up and (self._probing is None or self._probing.done()):
            self._probing = in_background(self._probe_once())
        with waiting():
            await self.unless_lost(_finished(self._probing))

    def lose(self, cause: str) -> ServerLostError:
        """Marks the server as down, which ends all that waits for it. Returns an error to raise."""
        if self._loss is not None:
            self._loss.set_result(None)
            self._loss, self.cause, self.was_lost = None, cause, True
            print(self.lose_episode(cause), file=sys.stderr)
        return self.lose_episode(self.cause)

    def lose_episode(self, cause: str) -> ServerLostError:
        return ServerLostError(f"{self.name} was lost: {cause}")

    def given_up(self) -> FatalError:
        seconds = self.config.server_timeout_s
        return FatalError(
            f"{self.name} has served no episode for {seconds:g} s (agent.server_timeout_s): "
            f"{self.cause}"
        )

    async def _connect_until_up(self) -> None:
        while not self.is_up:
            try:
                await self.open()
            except Exception as error:  # Each client library has errors of its own.
                self.cause = cause_of(error)
                await asyncio.sleep(RETRY_S)
        if self.was_lost:
            print(f"{self.name} is back", file=sys.stderr)

    async def _probe_once(self) -> None:
        try:
            async with time_limit(PROBE_S):
                await self.unless_lost(self.probe())
        except ServerLostError:
            pass
        except Exception as error:
            self.lose(cause_of(error))

    def ask_before_run(self, question: Callable[[], Coroutine[Any, Any, T]], is_patient: bool) -> T:
        """Asks on an event loop of its own. Raises InputError if the server does not answer.

        A worker `is_patient`, since it may be started again during an outage.
        """

        async def ask() -> T:
            async with time_limit(CONNECT_S):
                return await question()

        deadline = time.monotonic() + self.config.server_timeout_s * is_patient
        while True:
            try:
                # The caller's thread may have a running loop, and none may be left before a fork.
                with ThreadPoolExecutor(1) as thread:
                    return thread.submit(asyncio.run, ask()).result()
            except InputError:
                raise
            except Exception as error:
                self.cause = cause_of(error)
            if time.monotonic() >= deadline:
                problem = InputError(f"{self.name} cannot be reached: {self.cause}")
                raise self.given_up() if is_patient else problem
            time.sleep(RETRY_S)


async def _finished(task: asyncio.Task[None] | None) -> None:
    if task:
        await asyncio.wait([task])


def in_background(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a task that belongs to no episode."""
    return contextvars.Context().run(asyncio.create_task, work)


def waiting() -> AbstractContextManager[None]:
    """Within this block, the episode that is running does not use up `agent.timeout_s`."""
    return clock.doing("queue") if (clock := CURRENT_CLOCK.get()) else nullcontext()


def cause_of(error: BaseException) -> str:
    """One line without secrets, about the first error of a group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError) and not str(error):
        return "it does not answer"
    is_plain = type(error) is ConnectionError or isinstance(error, TailraceError)
    return shorten(redact(" ".join(str(error).split()) if is_plain else describe(error)), 400)
