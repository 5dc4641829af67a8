"""Sessions on OpenEnv servers: one WebSocket for each episode, and the wait for a free one.

The protocol has four messages, and is spoken here directly. OpenEnv's own client would load its
server's packages into each worker, and after a timeout goes on in a new session without saying so.
"""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from yarl import URL

from tailrace.core.errors import InputError
from tailrace.core.plan import LOOPBACK
from tailrace.core.processes import time_limit
from tailrace.core.recipe.agent import AgentConfig
from tailrace.rollout.environments.credentials import split_token, with_variables
from tailrace.rollout.environments.server import (
    CONNECT_S,
    PROBE_S,
    RETRY_S,
    Server,
    ServerLostError,
    cause_of,
    waiting,
)
from tailrace.rollout.environments.server_tools import ToolError

MAX_MESSAGE_BYTES = 100 << 20
_CALL_FAILED = ("VALIDATION_ERROR", "EXECUTION_ERROR")
_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}


class FullError(ConnectionError):
    """The server has no free session."""


class OpenEnvServer(Server):
    """An OpenEnv server. `capacity` is its number of sessions, known once it has refused one."""

    def __init__(self, url: str, config: AgentConfig) -> None:
        super().__init__("agent.openenv", url, config)
        bare, self._headers = split_token(with_variables("agent.openenv", url))
        try:
            self._url = (parsed := URL(bare)).with_scheme(_SCHEMES[parsed.scheme])
        except (KeyError, ValueError):
            raise InputError(f"{self.name} is not a URL such as http://localhost:8000") from None
        self.sessions, self.capacity = 0, math.inf

    def client(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(),
            raise_for_status=True,
            trust_env=self._url.host not in (LOOPBACK, "localhost"),
        )

    def address(self, path: str) -> URL:
        return (self._url / path).with_query(self._url.query)

    async def get(self, path: str) -> Any:
        async with self.client() as client, client.get(self.address(path)) as response:
            return await response.json()

    async def connect(self) -> None:
        await self.get("health")
        self.capacity = math.inf

    async def disconnect(self) -> None:
        """There is nothing to free: each session has a connection of its own."""

    async def probe(self) -> None:
        await self.get("health")


class Session:
    """One instance of the environment. `close` frees it on the server."""

    def __init__(self, server: OpenEnvServer) -> None:
        self.server, self._client, self._is_idle = server, server.client(), False
        self._socket: aiohttp.ClientWebSocketResponse | None = None

    async def open(self) -> None:
        """Raises FullError if no session is free, which the server says only when it is asked."""
        address = self.server.address("ws")
        self._socket = await self._client.ws_connect(address, max_msg_size=MAX_MESSAGE_BYTES)
        with suppress(ToolError):
            await self.ask("state")

    async def ask(self, kind: str, data: Any = None) -> dict[str, Any]:
        """Raises ToolError if the environment fails, and ConnectionError if the session is gone."""
        assert self._socket is not None
        message = {"type": kind} | ({} if data is None else {"data": data})
        self._is_idle = False
        with suppress(ConnectionError):  # The server may have said why before it hung up.
            await self._socket.send_str(json.dumps(message, default=str))
        received = await self._socket.receive()
        if received.type != aiohttp.WSMsgType.TEXT:
            raise ConnectionError("it closed the session")
        answer, self._is_idle = received.json(), True
        fields: dict[str, Any] = answer.get("data") or {}
        if answer.get("type") != "error":
            return fields
        if fields.get("code") == "CAPACITY_REACHED":
            self.server.capacity = fields.get("max_sessions") or 1
            raise FullError("its sessions are all taken; raise its max_concurrent_envs")
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in fields.get("errors", ()))
        text = "; ".join(problems) or str(fields.get("message"))
        raise ToolError(text) if fields.get("code") in _CALL_FAILED else ConnectionError(text)

    async def ask_in_episode(self, kind: str, data: Any) -> dict[str, Any]:
        """As `ask`, but a session that is gone raises ServerLostError."""
        try:
            return await self.server.unless_lost(self.ask(kind, data))
        except ConnectionError as error:
            raise self.server.lose_episode(cause_of(error)) from None

    async def close(self) -> None:
        try:
            if self._socket is not None and self._is_idle:
                # The server hangs up once the session is free for the next episode.
                with suppress(ConnectionError, TimeoutError):
                    async with asyncio.timeout(PROBE_S):
                        await self.ask("close")
            if self._socket is not None:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._socket.close(), RETRY_S)
        finally:
            await self._client.close()


class Sessions:
    """Gives episodes their sessions in order of arrival, each on the server that has the fewest."""

    def __init__(self, servers: list[OpenEnvServer]) -> None:
        self.servers, self._queue, self._freed = servers, asyncio.Lock(), asyncio.Event()
        self._in_use, self._last_used = 0, -math.inf

    @asynccontextmanager
    async def one(self) -> AsyncIterator[Session]:
        """Raises FatalError once this worker has had no session for `agent.server_timeout_s`."""
        first = self.servers[0]
        try:
            with waiting():
                async with time_limit(first.config.server_timeout_s, self._is_served):
                    while (session := await self._try(await self._take_place())) is None:
                        pass
        except TimeoutError:
            raise first.given_up() from None
        self._in_use += 1
        try:
            yield session
        finally:
            self._in_use, self._last_used = self._in_use - 1, time.monotonic()
            await self._give_back(session)

    def _is_served(self) -> bool:
        return bool(self._in_use) or time.monotonic() - self._last_used < RETRY_S

    async def _take_place(self) -> OpenEnvServer:
        async with self._queue:
            while True:
                if free := [e for e in self.servers if e.is_up and e.sessions < e.capacity]:
                    break
                self._freed.clear()
                down = [each.keep_connecting() for each in self.servers if not each.is_up]
                freed = asyncio.create_task(self._freed.wait())
                try:
                    await asyncio.wait([freed, *down], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    freed.cancel()
            for each in self.servers:
                each.keep_connecting()
            server = min(free, key=lambda each: each.sessions)
            server.sessions += 1
            return server

    async def _try(self, server: OpenEnvServer) -> Session | None:
        """Opens a session in the place that was taken, or gives the place back."""
        session, is_open = Session(server), False
        try:
            try:
                async with time_limit(CONNECT_S):
                    opening = asyncio.create_task(server.unless_lost(session.open()))
                    await _watched(opening, server)
                is_open = True
            except (OSError, aiohttp.ClientError, ServerLostError) as error:
                if not isinstance(error, ServerLostError):
                    server.cause = cause_of(error)
                with suppress(ServerLostError):
                    await server.check()
                # Other workers may hold the sessions, and nothing tells when one is free.
                await asyncio.sleep(RETRY_S / 5)
        finally:
            if not is_open:
                await self._give_back(session)
        return session if is_open else None

    async def _give_back(self, session: Session) -> None:
        try:
            with waiting():
                await session.close()
        finally:
            session.server.sessions -= 1
            self._freed.set()


async def _watched(opening: asyncio.Task[None], server: OpenEnvServer) -> None:
    """Awaits a new session, which may rightly take long, as long as the server answers."""
    try:
        while not (await asyncio.wait([opening], timeout=PROBE_S))[0]:
            with suppress(ServerLostError):
                await server.check()
        opening.result()
    finally:
        opening.cancel()
