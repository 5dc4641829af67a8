"""The recipe's section `[agent]`, and which of its keys bring tools, prompts or a reward."""

from typing import Annotated

from tailrace.core.recipe.keys import Count, Seconds, Section, Size, Table, Text, Texts, key

_DRIVERS = ("fn", "environment", "environment_factory", "openenv", "verifiers")
_OWN_PROMPTS = ("environment", "environment_factory", "openenv")
"""The keys of `[agent]` whose `reset` can give the prompt, so that no data is needed."""
EMPTY_PROMPTS = "empty-prompts"
"""The name of the data that such a run has."""
VERIFIERS = "verifiers"
"""The name of the data whose rows are the tasks of `agent.verifiers`."""
_HAS_DRIVER = "|".join(f"agent.{each}" for each in _DRIVERS)
_HAS_SERVER = "agent.mcp|agent.openenv|agent.verifiers"
_HAS_TOOLS = f"agent.tools|agent.environment_factory|{_HAS_SERVER}"
HAS_AGENT = f"{_HAS_DRIVER}|agent.tools|agent.mcp"


class AgentConfig(Section, frozen=True):
    """`[agent]`: episodes of several turns, and their limits."""

    fn: Annotated[Text | None, key("A function that runs the episode", names="code")] = None
    tools: Annotated[Texts, key("The functions that the model may call", names="code")] = ()
    environment: Annotated[Text | None, key("A class with `reset` and `step`", names="code")] = None
    environment_factory: Annotated[
        Text | None, key("As in TRL: makes objects whose methods are tools", names="code")
    ] = None
    mcp: Annotated[
        Texts,
        key(
            "[MCP servers](environments.md#mcp), by URL or command",
            names="command",
            on_resume="free",
        ),
    ] = ()
    openenv: Annotated[
        Text | None,
        key("An [OpenEnv server](environments.md#openenv)'s URL, or several", on_resume="free"),
    ] = None
    verifiers: Annotated[
        Text | None, key("The id of a [verifiers taskset](environments.md#verifiers)")
    ] = None
    args: Annotated[Table, key("Keywords for your code", needs=_HAS_DRIVER)] = {}
    tool_format: Annotated[
        Text | None,
        key("`hermes`, `json`, or a function", default="by the chat template", names="code"),
    ] = None
    max_turns: Annotated[Size, key("Answers of the model in an episode")] = 8
    max_tokens: Annotated[
        Count | None,
        key("Answers and observations together", default="`max_turns * (max_new_tokens + 256)`"),
    ] = None
    max_observation_tokens: Annotated[Count, key("A longer observation is cut")] = 1024
    limit_reward: Annotated[float, key("The reward if a limit ends an episode that has none")] = 0.0
    timeout_s: Annotated[Seconds, key("Time limit for an episode", on_resume="free")] = 600.0
    tool_timeout_s: Annotated[
        Seconds, key("Time limit for a call, once it runs", needs=_HAS_TOOLS, on_resume="free")
    ] = 30.0
    tool_concurrency: Annotated[
        Size, key("Calls under way in each rollout worker", needs=_HAS_TOOLS, on_resume="free")
    ] = 64
    python_sandbox: Annotated[
        bool, key("Isolate the `python` tool", needs="agent.tools=python", on_resume="free")
    ] = True
    python_memory_mb: Annotated[
        int,
        key("Memory of `python`", ge=64, le=10**6, needs="agent.tools=python", on_resume="free"),
    ] = 1024
    server_timeout_s: Annotated[
        Seconds, key("A longer outage ends the run", needs=_HAS_SERVER, on_resume="free")
    ] = 600.0
    local_shell: Annotated[
        bool,
        key("Run the model's commands uncontained", needs="agent.verifiers", on_resume="free"),
    ] = False

    @property
    def is_set(self) -> bool:
        return bool(self.drivers or self.tools or self.mcp)

    @property
    def drivers(self) -> list[str]:
        """The keys that are set to run the episode, and may give its reward. One is allowed."""
        return [each for each in _DRIVERS if getattr(self, each)]

    @property
    def gives_prompts(self) -> bool:
        return any(getattr(self, each) for each in _OWN_PROMPTS)

    @property
    def tools_key(self) -> str:
        """The key that brings the tools, for an error message."""
        keys = (each for each in ("tools", "mcp", *_DRIVERS) if getattr(self, each))
        return f"agent.{next(keys, 'tools')}"
