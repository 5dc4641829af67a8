"""`agent.mcp`: the tools of MCP servers, each at a URL or started by a command."""

import asyncio
import itertools
import os
import re
import shlex
import shutil
import sys
import tempfile
from contextlib import AsyncExitStack
from functools import cache, partial
from typing import IO, Any

import httpx2
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import CONNECTION_CLOSED

from tailrace.core.errors import InputError
from tailrace.core.recipe.agent import AgentConfig
from tailrace.core.secrets import guard_address
from tailrace.rollout.environments.credentials import split_token, with_variables
from tailrace.rollout.environments.server import (
    PROBE_S,
    Server,
    ServerLostError,
    cause_of,
    in_background,
)
from tailrace.rollout.environments.server_tools import (
    ServerTool,
    ToolError,
    read_result,
    tool_schema,
)

MAX_TOOLS = 10_000
# Leads the server's process group, and kills all of it when the server or the worker ends.
_SUPERVISOR = """
import ctypes, os, signal, subprocess, sys
def end(*_):
    os.killpg(0, signal.SIGKILL)
signal.signal(signal.SIGTERM, end)
ctypes.CDLL(None).prctl(1, signal.SIGTERM, 0, 0, 0)
try:
    if os.getppid() == int(sys.argv[1]):
        subprocess.call(sys.argv[2:])
except OSError as error:
    print(error, file=sys.stderr, flush=True)
end()
"""
_tls_settings = cache(httpx2.create_ssl_context)  # Reading the certificates takes 30 ms.


def _http_client(headers: dict[str, str]) -> Any:
    """A client without limits of its own, since `Tools` limits the calls."""
    limits = httpx2.Limits(max_connections=None)
    return httpx2.AsyncClient(headers=headers, timeout=None, limits=limits, verify=_tls_settings())


class McpServer(Server):
    """One connection to an MCP server, which a worker's episodes share."""

    def __init__(self, target: str, config: AgentConfig, key: str = "agent.mcp") -> None:
        super().__init__(key, target, config)
        is_url = target.startswith(("http://", "https://"))
        self._url = with_variables(key, target) if is_url else None
        self._command = None if is_url else self._parse_command(key, target)
        self._stderr: IO[str] | None = None
        self._client: Any = None
        self._holding: asyncio.Task[None] | None = None

    def _parse_command(self, key: str, line: str) -> Any:
        guard_address(line)
        try:
            words = [with_variables(key, each) for each in shlex.split(line)]
        except ValueError as error:
            raise InputError(f"{self.name}: {error}") from None
        settings = list(itertools.takewhile(re.compile(r"[A-Za-z_]\w*=").match, words))
        variables, words = dict(each.split("=", 1) for each in settings), words[len(settings) :]
        if not words or not shutil.which(words[0], path=variables.get("PATH")):
            raise InputError(f"{self.name} is neither an http(s) URL nor a command that is found")
        arguments = ["-I", "-S", "-c", _SUPERVISOR, str(os.getpid()), *words]
        # The client adds only HOME, PATH and the like. This Python may need its libraries' folder.
        libraries = {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"}
        return StdioServerParameters(
            command=sys.executable, args=arguments, env=libraries | variables
        )

    async def connect(self) -> None:
        connected: asyncio.Future[Any] = asyncio.Future()
        self._holding = holding = in_background(self._hold(connected))
        await asyncio.wait([connected, holding], return_when=asyncio.FIRST_COMPLETED)
        if holding.done():
            raise ConnectionError(self.cause)
        self._client = connected.result()

    async def _hold(self, connected: asyncio.Future[Any]) -> None:
        """Keeps the client open. It must be left by the task that entered it."""
        try:
            async with AsyncExitStack() as held:
                if self._url:
                    url, headers = split_token(self._url)
                    http = await held.enter_async_context(_http_client(headers))
                    transport = streamable_http_client(url, http_client=http)
                else:
                    transport = stdio_client(self._command, self._stderr or sys.__stderr__)
                connected.set_result(await held.enter_async_context(Client(transport)))
                await asyncio.Future()
        except Exception as error:
            if self._holding is asyncio.current_task():
                self.cause = cause_of(error)
                self.lose(self.cause)

    async def disconnect(self) -> None:
        holding, self._holding = self._holding, None
        if holding:
            holding.cancel()
            await asyncio.wait([holding], timeout=PROBE_S)

    async def probe(self) -> None:
        await self._client.list_tools(cache_mode="bypass")

    async def tools(self, prefix: str = "") -> list[ServerTool]:
        """Lists the tools, page by page. The model sees their names after the `prefix`."""
        tools, cursor = list[ServerTool](), None
        while len(tools) <= MAX_TOOLS:
            page = await self.unless_lost(self._client.list_tools(cursor=cursor))
            for each in page.tools:
                schema = tool_schema(prefix + each.name, each.description, each.input_schema)
                tools.append(ServerTool(schema, partial(self._call, each.name), self.check))
            if not (cursor := page.next_cursor):
                return tools
        raise InputError(f"{self.name} lists over {MAX_TOOLS:,} tools")

    def discover(self, is_patient: bool) -> list[ServerTool]:
        """The tools, from a connection that is then closed. Raises InputError if there are none."""

        async def list_tools() -> list[ServerTool]:
            with tempfile.TemporaryFile("w+", errors="replace") as self._stderr:
                try:
                    await self.open()
                    return await self.tools()
                except ConnectionError as error:
                    self._stderr.seek(0)
                    last_words = self._stderr.read().strip().rpartition("\n")[2]
                    raise ConnectionError(last_words or str(error)) from None
                finally:
                    await self.close()

        tools, self._stderr = self.ask_before_run(list_tools, is_patient), None
        if not tools:
            raise InputError(f"{self.name} has no tools")
        return tools

    async def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        async def call() -> Any:
            return await self._client.call_tool(name, arguments)

        try:
            result = await self.unless_lost(call())
        except ServerLostError:
            raise
        except Exception as error:
            if isinstance(error, MCPError) and error.code == CONNECTION_CLOSED:
                raise self.lose("it closed the connection") from None
            await self.check()
            raise ToolError(cause_of(error)) from None
        return read_result(result.model_dump(mode="json"))
