"""What a user's agent is given. This is public."""

import copy
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tailrace.core.records import DEFAULT_POLICY, Prompt, StopReason

Message = dict[str, Any]


class EpisodeOver(Exception):
    """Raised by `generate` once a limit has ended the episode. What it has so far is scored."""


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    """Without special tokens, and with a stop string that ended it."""
    tokens: list[int]
    message: Message
    """The assistant's message, to be added to the history."""
    stop_reason: StopReason
    prompt_tokens: int
    bad_call: bool = False
    """It began a tool call that could not be read."""

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return list(self.message.get("tool_calls", ()))

    @property
    def finished(self) -> bool:
        return self.stop_reason in ("stop", "stop_string")


@dataclass(frozen=True, slots=True)
class GenerateRequest:
    prompt: Prompt | list[int]
    tools: Sequence[Any] = ()
    max_new_tokens: int | None = None
    stop: Sequence[str] = ()
    policy: str = DEFAULT_POLICY


@dataclass(eq=False)
class Episode:
    row: dict[str, Any]
    prompt: Prompt
    messages: list[Message]
    """The prompt as messages; the agent may add to this list."""
    answer: Any
    seed: int
    """The same for all episodes of a group, and after a restart."""
    tools: list[dict[str, Any]]
    """The schemas of the row's tools, and of `agent.tools`."""
    base_url: str
    """Of this episode's own OpenAI-compatible endpoint."""
    _generate: Callable[[GenerateRequest], Awaitable[Reply]] = field(repr=False)
    _call: Callable[[str, Any], Awaitable[str]] = field(repr=False)
    _fit: Callable[[str], Awaitable[str]] = field(repr=False)
    api_key: str = "unused"
    info: dict[str, Any] = field(default_factory=dict)
    """Rewards get it as `sample.info`."""
    reward: Any = None
    """The episode's own, unless it returns one. It counts even if a limit ends the episode."""

    async def generate(
        self,
        prompt: Prompt | list[int] | None = None,
        *,
        policy: str = DEFAULT_POLICY,
        tools: Sequence[Any] | None = None,
        max_new_tokens: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Reply:
        """A policy's answer to messages, text or ids; by default, to the row's prompt."""
        prompt = copy.deepcopy(self.prompt if prompt is None else prompt)
        stops = [stop] if isinstance(stop, str) else list(stop)
        offered = self.tools if tools is None and policy == DEFAULT_POLICY else tools or ()
        return await self._generate(GenerateRequest(prompt, offered, max_new_tokens, stops, policy))

    async def call(self, tool_call: dict[str, Any]) -> Message:
        """Runs one of a reply's `tool_calls`. A failure is told in the message, not raised."""
        function = tool_call["function"]
        result = await self._call(function["name"], function["arguments"])
        head = {"role": "tool", "tool_call_id": tool_call.get("id"), "name": function["name"]}
        return head | {"content": result}

    async def observation(self, text: str) -> str:
        """Outside text made fit for the history, as tool messages are by themselves."""
        return await self._fit(text)
