"""The public API of agents: the `Episode` that an agent is given, and the model's `Reply`."""

import copy
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from tailrace.core.records import DEFAULT_POLICY, Prompt, StopReason
from tailrace.rollout.agents.history.reuse import PerMessage

Message = dict[str, Any]
Content = str | list[Any]
"""A message's text or, if it has images, its parts in OpenAI's form."""


class EpisodeOver(Exception):
    """Ends an episode, which is scored as it stands. `generate` raises it, and a tool may."""


class ScoringError(Exception):
    """An environment could not score the episode. No limit excuses that."""


class Tool(Protocol):
    """Something that the model can call."""

    schema: dict[str, Any]
    """Its name, description and parameters, in OpenAI's form."""

    def bind(self, arguments: Any) -> dict[str, Any]:
        """Checks the model's arguments. Raises TypeError for a wrong one."""

    async def run(self, arguments: dict[str, Any]) -> Any: ...


@dataclass(frozen=True, slots=True)
class Reply:
    """The model's answer in one turn."""

    text: str
    """The answer without special tokens. It includes a stop string that ended it."""
    tokens: list[int]
    message: Message
    """The assistant's message, to be added to the history."""
    stop_reason: StopReason
    prompt_tokens: int
    bad_call: bool = False
    """Whether the model began a tool call that could not be parsed."""

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return list(self.message.get("tool_calls", ()))

    @property
    def finished(self) -> bool:
        return self.stop_reason in ("stop", "stop_string")


@dataclass(frozen=True, slots=True)
class GenerateRequest:
    prompt: Prompt | list[int]
    tools: Sequence[Any]
    max_new_tokens: int | None
    stop: Sequence[str]
    policy: str


@dataclass(eq=False)
class Episode:
    """What an agent works with: one row of the data, and methods to call the model and tools."""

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
    """The address of this episode's OpenAI-compatible endpoint."""
    _generate: Callable[[GenerateRequest], Awaitable[Reply]] = field(repr=False)
    _call: Callable[[str, Any, Mapping[str, Tool]], Awaitable[Content]] = field(repr=False)
    _fit: Callable[[Any], Awaitable[Content]] = field(repr=False)
    until_scored: ExitStack = field(repr=False)
    """What is entered here is left once the episode has its score, or is given up."""
    api_key: str = "unused"
    info: dict[str, Any] = field(default_factory=dict)
    """The agent's notes, which rewards get as `sample.info`."""
    reward: Any = None
    """The reward if the agent returns none. It counts even if a limit ends the episode."""
    own_tools: dict[str, Tool] = field(default_factory=dict)
    """Tools with this episode's state, by name. After a restart, all their calls are made again."""
    events: Counter[str] = field(default_factory=Counter)
    """What happened in the episode, to be counted in the run's metrics."""
    environment: Any = None
    """What the program keeps for its `finish`, and after that what the rewards get."""
    _copies: dict[str, PerMessage[Any]] = field(
        default_factory=partial(defaultdict, PerMessage), repr=False
    )
    """For each policy, the copies of its last prompt's messages."""

    async def generate(
        self,
        prompt: Prompt | list[int] | None = None,
        *,
        policy: str = DEFAULT_POLICY,
        tools: Sequence[Any] | None = None,
        max_new_tokens: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Reply:
        """Has a policy answer messages, text or ids; by default, the row's prompt."""
        prompt = self.prompt if prompt is None else prompt
        if isinstance(prompt, list):
            is_ids = all(type(each) is int for each in prompt)
            prompt = prompt[:] if is_ids else self._copies[policy].map(copy.deepcopy, prompt)
        stops = [stop] if isinstance(stop, str) else list(stop)
        offered = self.tools if tools is None and policy == DEFAULT_POLICY else tools or ()
        return await self._generate(GenerateRequest(prompt, offered, max_new_tokens, stops, policy))

    async def call(self, tool_call: dict[str, Any]) -> Message:
        """Runs one of a reply's `tool_calls`. A failure is reported in the message, not raised.

        Raises EpisodeOver if the tool ends the episode.
        """
        function = tool_call["function"]
        result = await self._call(function["name"], function["arguments"], self.own_tools)
        head = {"role": "tool", "tool_call_id": tool_call.get("id"), "name": function["name"]}
        return head | {"content": result}

    async def observation(self, text: Any) -> Content:
        """Cuts text to the limit and takes special tokens out, as is done for tool messages.

        It also takes an image, or a list of texts and images.
        """
        return await self._fit(text)
