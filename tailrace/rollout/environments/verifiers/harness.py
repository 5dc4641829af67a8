"""The harness of a chat with the task's tools, which gives the model no shell.

It does what verifiers' `null` harness does, but within the worker. That one installs packages,
and starts a process for each turn of the user.
"""

import json
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire

from tailrace.core.recipe.agent import AgentConfig
from tailrace.rollout.agents.episode import Episode, EpisodeOver, Message, Tool
from tailrace.rollout.environments.mcp import McpServer
from tailrace.rollout.environments.server import Server, ServerLostError, cause_of
from tailrace.rollout.environments.verifiers.hosted import refuse

__all__ = ["ChatHarness"]  # This is how verifiers finds a module's harness.
HARNESS_ID = "tailrace_chat"
SHELL_REMEDY = (
    "set the agent's runtime.type in agent.args to docker, podman or apptainer, or contain the "
    "job yourself and set agent.local_shell = true"
)


@dataclass(frozen=True, slots=True)
class Playing:
    """The episode to which the running code of verifiers belongs."""

    episode: Episode
    config: AgentConfig
    serving: Server
    shared_tools: frozenset[str]
    """The names of the tool servers that `serving` has started for all episodes."""


PLAYING: ContextVar[Playing] = ContextVar("playing")


class ChatHarness(vf.Harness[vf.HarnessConfig]):  # type: ignore[misc]
    """Asks the model through verifiers, which records the trace, and runs its tool calls."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = SUPPORTS_TOOL_INTERCEPTION = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        playing, (system, prompt) = PLAYING.get(), self.resolve_prompt(data)
        if not playing.config.local_shell:
            forbid_commands(runtime)
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        is_text = isinstance(prompt, str)
        messages += (
            [{"role": "user", "content": prompt}] if is_text else map(message_to_wire, prompt)
        )
        async with AsyncExitStack() as held:
            tools: dict[str, Tool] = {}
            for name, url in mcp_urls.items():
                held.push_async_callback((server := _ToolServer(playing, name, url)).close)
                tools |= await server.open_tools()
            for name in self.config.disabled_tools or ():
                tools.pop(name, None)
            headers = {"Authorization": f"Bearer {secret}"}
            http = aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout())
            await held.enter_async_context(http)
            chat = _Chat(http, replace(playing.episode, own_tools=tools), tool_interception_url)
            try:
                await chat.run(f"{endpoint}/chat/completions", ctx.model, messages)
            except EpisodeOver:
                trace.stop("limit")  # The task's rewards then score what there is.
        return vf.ProgramResult(0, "", "")


def forbid_commands(runtime: Any) -> None:
    """Once the model has spoken, a task's command may run what it wrote, as when tests score it."""

    async def refused(*arguments: Any, **keywords: Any) -> NoReturn:
        raise refuse(f"a task runs a command that may hold the model's code; {SHELL_REMEDY}")

    runtime.run = runtime.open_process = runtime.run_background = refused


class _ToolServer(McpServer):
    """An episode's connection to a tool server. A shared one that is lost is started again."""

    def __init__(self, playing: Playing, name: str, url: str) -> None:
        super().__init__(url, playing.config, "agent.verifiers")
        self.name, self._own_name = f"agent.verifiers: the tool server {name}".strip(), name
        self._serving = playing.serving if name in playing.shared_tools else None

    def lose(self, cause: str) -> ServerLostError:
        if self._serving:
            self._serving.lose(f"its tool server {self._own_name}: {cause}")
        return super().lose(cause)

    async def open_tools(self) -> dict[str, Tool]:
        """Their names start with the server's, as in verifiers' own harnesses."""
        try:
            await self.open()
            tools = await self.tools(f"{self._own_name}_" if self._own_name else "")
        except Exception as error:
            self.lose(cause := cause_of(error))
            raise vf.ToolsetError(f"the tool server {self._own_name}: {cause}") from None
        return {each.schema["function"]["name"]: each for each in tools}


@dataclass(frozen=True, slots=True)
class _Chat:
    """A conversation until the model answers without a call. `gate` may deny each call."""

    http: aiohttp.ClientSession
    episode: Episode
    gate: str | None

    async def run(self, url: str, model: str, messages: list[Message]) -> None:
        schemas = [each.schema for each in self.episode.own_tools.values()]
        request = {"model": model, "messages": messages} | ({"tools": schemas} if schemas else {})
        while True:
            messages.append(answer := (await self._post(url, request))["choices"][0]["message"])
            if not answer.get("tool_calls"):
                return
            for call in answer["tool_calls"]:
                messages.append(await self._call(call))

    async def _call(self, call: dict[str, Any]) -> Message:
        function = call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
        if self.gate:
            decision = await self._post(self.gate, function | {"tool_call_id": call["id"]})
            if decision["action"] == "stop":
                raise EpisodeOver
            if decision["action"] == "deny":
                return dict(decision["message"])
        return await self.episode.call(call | {"function": function})

    async def _post(self, url: str, fields: dict[str, Any]) -> Any:
        async with self.http.post(url, json=fields) as response:
            text = await response.text()
        if response.ok:
            return json.loads(text)
        raise EpisodeOver if "episode_over" in text else RuntimeError(text)
