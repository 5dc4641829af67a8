"""What runs an episode: the user's function, or a loop over tools or over an environment."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tailrace.core import usercode
from tailrace.core.errors import InputError, shorten
from tailrace.core.recipe.config import AgentConfig
from tailrace.rollout.agents import threads
from tailrace.rollout.agents.episode import Episode, EpisodeOver, Message
from tailrace.rollout.agents.tools import Tools, as_text

_OFFERED = ("row", "prompt", "messages", "answer", "base_url", "api_key", "seed")
_UNREADABLE = {"role": "tool", "content": "Error: a call is not valid JSON with name and arguments"}


@dataclass(frozen=True, slots=True)
class Program:
    run: Callable[[Episode], Awaitable[Any]]
    tools: Tools


def load_program(config: AgentConfig) -> Program | None:
    """Runs the user's code. None is one answer to the prompt, and no agent."""
    if not config.is_set:
        return None
    tools = Tools(config)
    if config.fn:
        function = usercode.load("agent.fn", config.fn)
        return Program(partial(_call_agent, function, _wants(function, config), config.args), tools)
    if config.environment:
        kind = usercode.load("agent.environment", config.environment)
        for method in ("reset", "step") if inspect.isclass(kind) else ():
            if not callable(getattr(kind, method, None)):
                raise InputError(f"agent.environment: {config.environment} has no method {method}")
        _check_binding("agent.environment", kind, config.args)
        return Program(partial(_step_through, partial(kind, **config.args)), tools)
    return Program(partial(_use_tools, config.max_turns), tools)


def _wants(function: Callable[..., Any], config: AgentConfig) -> dict[str, str | None]:
    """For each parameter, the episode's attribute to pass; None is the episode itself."""
    names = [name for name in inspect.signature(function).parameters if name not in config.args]
    wants: dict[str, str | None] = {name: name for name in names if name in _OFFERED}
    if "episode" in names or (names and "base_url" not in wants and names[0] not in wants):
        wants["episode" if "episode" in names else names[0]] = None
    if None not in wants.values() and "base_url" not in wants:
        raise InputError(f"agent.fn: {config.fn} must take the episode, or base_url")
    _check_binding("agent.fn", function, wants | config.args)
    return wants


def _check_binding(key: str, function: Callable[..., Any], given: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind(**given)
    except TypeError as error:
        others = f"episode, {', '.join(_OFFERED)} and " * (key == "agent.fn")
        raise InputError(f"{key}: {error}; it is given {others}agent.args") from None


async def _call_agent(
    function: Callable[..., Any],
    wants: Mapping[str, str | None],
    args: Mapping[str, Any],
    episode: Episode,
) -> Any:
    given = {name: getattr(episode, what) if what else episode for name, what in wants.items()}
    result = await threads.call(function, **given, **args)
    return None if isinstance(result, str) else result  # Its last answer is no reward.


async def _use_tools(max_turns: int, episode: Episode) -> None:
    messages = episode.messages
    for turn in range(1, max_turns + 1):
        reply = await episode.generate(messages)
        unread = [_UNREADABLE] * (reply.bad_call and reply.finished)
        if not reply.tool_calls and not unread:
            return
        if turn < max_turns:  # Nobody would read the results of the last.
            results = await asyncio.gather(*map(episode.call, reply.tool_calls))
            _extend(messages, reply.message, *results, *unread)
    raise EpisodeOver("max_turns")


async def _step_through(make: Callable[[], Any], episode: Episode) -> None:
    environment, messages = await threads.call(make), episode.messages
    try:
        first = await _reset(environment, episode)
        text = None if first is None else as_text(first, "the environment's reset")
        asking = messages[-2:][0] if messages[-1]["role"] == "assistant" else messages[-1]
        if text is not None and text != asking["content"]:
            asking["content"] += f"\n\n{await episode.observation(text)}"
        episode.reward, done = 0.0, False
        while not done:
            reply = await episode.generate(messages)
            observation, reward, done, info = _step(
                await threads.call(environment.step, reply.text)
            )
            episode.reward += reward
            episode.info |= info
            if not done:
                content = await episode.observation(as_text(observation, "the environment's step"))
                _extend(messages, reply.message, {"role": "user", "content": content})
    finally:
        if hasattr(environment, "close"):
            await threads.call(environment.close)


def _extend(messages: list[Message], *more: Message) -> None:
    """An answer takes the place of its beginning, if the prompt had one."""
    messages[len(messages) - (messages[-1]["role"] == "assistant") :] = more


async def _reset(environment: Any, episode: Episode) -> Any:
    """It is given what it names of the row's columns, the row and a seed."""
    parameters = inspect.signature(environment.reset).parameters
    offered = {"seed": episode.seed} | episode.row | {"row": episode.row}
    given = {name: value for name, value in offered.items() if name in parameters}
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        given = episode.row | given
    result = await threads.call(environment.reset, **given)
    return result[0] if isinstance(result, tuple) else result


def _step(result: Any) -> tuple[Any, float, bool, Mapping[str, Any]]:
    match result:
        case (observation, reward, done):
            return observation, float(reward), bool(done), {}
        case (observation, reward, done, info):
            return observation, float(reward), bool(done), info or {}
        case (observation, reward, terminated, truncated, info):
            return observation, float(reward), bool(terminated or truncated), info or {}
    raise ValueError(f"step returned {shorten(repr(result), 80)}, not (observation, reward, done)")
