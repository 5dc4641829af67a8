"""`agent.openenv`: an episode is a session on an OpenEnv server.

The schema of the environment's action decides how the model acts. If it is one text field, each
answer is an action. If the environment has MCP tools, the model calls those. Any other action is
offered as the tool `step`.
"""

from functools import partial
from typing import Any

from tailrace.core.errors import FatalError, InputError
from tailrace.core.processes import time_limit
from tailrace.core.recipe.agent import AgentConfig
from tailrace.core.secrets import redact
from tailrace.rollout.agents.content import as_text, joined
from tailrace.rollout.agents.episode import Episode, EpisodeOver, ScoringError
from tailrace.rollout.agents.program import Program, extend, last_question
from tailrace.rollout.data.tables import EMPTY_PROMPT
from tailrace.rollout.environments.openenv_sessions import OpenEnvServer, Session, Sessions
from tailrace.rollout.environments.server_tools import (
    ServerTool,
    ToolError,
    read_result,
    tool_schema,
)

_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")


class OpenEnvProgram(Program):
    """Resets a session with the group's seed and the row, and sums the rewards of its steps."""

    def __init__(self, config: AgentConfig) -> None:
        super().__init__(config)
        urls = str(config.openenv).replace(",", " ").split()
        self._sessions = Sessions([OpenEnvServer(each, config) for each in urls or [""]])
        self._text_field: str | None = None
        self._has_mcp_tools, self._schemas = False, list[dict[str, Any]]()

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return [*super().schemas, *self._schemas]

    def discover(self, is_patient: bool) -> None:
        servers, actions = self._sessions.servers, {}
        for server in servers:
            try:
                question = partial(self._describe, server)
                actions[server.name] = server.ask_before_run(question, is_patient)
                if is_patient:  # The others were compared before the run, and may be down now.
                    break
            except FatalError:
                if server is servers[-1]:
                    raise
        (first, action), *others = actions.items()
        if odd := [name for name, each in others if each != action]:
            raise InputError(f"{odd[0]} takes other actions than {first.partition(': ')[2]}")
        self._read_action(action)

    async def _describe(self, server: OpenEnvServer) -> Any:
        """The schema of the server's action or, if it has MCP tools, the list of those."""
        schemas = await server.get("schema")
        if not isinstance(schemas, dict) or not isinstance(action := schemas.get("action"), dict):
            raise InputError(f"{server.name} is not an OpenEnv server: /schema has no action")
        if action.get("title") not in _MCP_ACTIONS:
            return action
        session = Session(server)
        try:
            await session.open()
            return (await session.ask("step", {"type": "list_tools"}))["observation"]["tools"]
        finally:
            await session.close()

    def _read_action(self, action: Any) -> None:
        if isinstance(action, list):
            if not action:
                raise InputError("agent.openenv: the environment has neither an action nor a tool")
            self._has_mcp_tools = True
            self._schemas = [
                tool_schema(each["name"], each["description"], each["input_schema"])
                for each in action
            ]
            return
        fields = {k: v for k, v in action.get("properties", {}).items() if k != "metadata"}
        texts = [k for k, v in fields.items() if v.get("type") == "string" and "enum" not in v]
        if len(fields) == len(texts) == 1 and not self.tools.schemas:
            self._text_field = texts[0]
            return
        parameters = {k: v for k, v in action.items() if k != "description"}
        description = action.get("description", "Takes one action in the environment.")
        self._schemas = [tool_schema("step", description, parameters | {"properties": fields})]

    async def close(self) -> None:
        await super().close()
        for each in self._sessions.servers:
            await each.close()

    async def run(self, episode: Episode) -> None:
        async with self._sessions.one() as session:
            await self._reset(session, episode)
            episode.reward = 0.0
            if self._text_field:
                return await self._converse(session, episode, self._text_field)
            for schema in self._schemas:
                name = schema["function"]["name"]
                call = partial(self._call, session, episode, name)
                episode.own_tools[name] = ServerTool(schema, call, partial(_time_out, session))
            await super().run(episode)

    async def _reset(self, session: Session, episode: Episode) -> None:
        """Adds the first observation to the prompt."""
        columns = {k: v for k, v in episode.row.items() if k != "prompt" or v != EMPTY_PROMPT}
        given = {"seed": episode.seed} | columns | self.config.args
        try:
            async with time_limit(self.config.tool_timeout_s):
                result = await session.ask_in_episode("reset", given)
        except TimeoutError:
            await session.server.check()
            limit = f"{self.config.tool_timeout_s:g} s (agent.tool_timeout_s)"
            raise session.server.lose_episode(f"a reset took over {limit}") from None
        except ToolError as error:
            raise RuntimeError(f"the environment's reset failed: {error}") from None
        if result.get("done"):
            raise RuntimeError("the environment was done at its reset")
        question, seen = last_question(episode.messages), _shown(result)
        if seen and seen != question["content"]:
            gap = "\n\n" if question["content"] else ""
            question["content"] = joined(question["content"], gap, await episode.observation(seen))

    async def _converse(self, session: Session, episode: Episode, field: str) -> None:
        """Sends each answer as an action, until the environment or a limit ends the episode."""
        while True:
            reply = await episode.generate(episode.messages)
            try:
                async with time_limit(self.config.tool_timeout_s):
                    seen = _shown(await _step(session, episode, {field: _answer(reply.message)}))
            except ToolError as error:
                episode.events["tool_error"] += 1
                seen = redact(f"Error: {error}")
            except TimeoutError:
                episode.events["tool_timeout"] += 1
                await _time_out(session)
            observation = {"role": "user", "content": await episode.observation(seen)}
            extend(episode.messages, reply.message, observation)

    async def _call(
        self, session: Session, episode: Episode, name: str, arguments: dict[str, Any]
    ) -> Any:
        if not self._has_mcp_tools:
            return _shown(await _step(session, episode, arguments))
        action = {"type": "call_tool", "tool_name": name, "arguments": arguments}
        seen = (result := await _step(session, episode, action)).get("observation", {})
        if error := seen.get("error"):
            raise ToolError(error["message"] if isinstance(error, dict) else error)
        if isinstance(value := seen.get("result"), dict) and isinstance(value.get("content"), list):
            return read_result(value)
        return _shown(result) if value is None else value


async def _step(session: Session, episode: Episode, action: dict[str, Any]) -> dict[str, Any]:
    """Takes the action and adds its reward. Raises EpisodeOver if it was the last."""
    result = await session.ask_in_episode("step", action)
    episode.reward += float(result.get("reward") or 0)
    episode.info |= result.get("metadata") or {}
    if result.get("done"):
        raise EpisodeOver("stop")
    return result


async def _time_out(session: Session) -> None:
    """Fails an episode whose step never returned, so that a stall earns no more than play."""
    await session.server.check()
    raise ScoringError("a step took longer than agent.tool_timeout_s")


def _answer(message: dict[str, Any]) -> str:
    """The text of an answer, without the reasoning before it."""
    return str(message["content"]).rpartition("</think>")[2].strip()


def _shown(result: dict[str, Any]) -> str:
    """An observation's only text, or its fields as JSON. Without fields, its metadata."""
    fields = dict(result.get("observation") or {})
    metadata = fields.pop("metadata", None) or result.get("metadata")
    fields = fields or metadata or {}
    if len(fields) == 1 and isinstance(only := next(iter(fields.values())), str):
        return only
    filled = {name: value for name, value in fields.items() if value is not None}
    return as_text(filled, "the environment") if filled else ""
