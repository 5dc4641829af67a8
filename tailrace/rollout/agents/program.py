"""The program that drives an episode: the user's function, a tool loop or an environment loop."""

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
    """Imports the user's code. Returns None if the recipe has no agent, tools or environment."""
    if not config.is_set:
        return None
    tools = Tools(config)
    if config.fn:
        function = usercode.load("agent.fn", config.fn)
        wanted = _parameters(function, config)
        return Program(partial(_call_agent, function, wanted, config.args), tools)
    if config.environment:
        kind = usercode.load("agent.environment", config.environment)
        for method in ("reset", "step") if inspect.isclass(kind) else ():
            if not callable(getattr(kind, method, None)):
                raise InputError(f"agent.environment: {config.environment} has no method {method}")
        _check_binding("agent.environment", kind, config.args)
        return Program(partial(_run_environment, partial(kind, **config.args)), tools)
    return Program(partial(_run_tool_loop, config.max_turns), tools)


def _parameters(function: Callable[..., Any], config: AgentConfig) -> dict[str, str | None]:
    """Maps each parameter to the episode's attribute to pass, or to None for the episode."""
    names = [name for name in inspect.signature(function).parameters if name not in config.args]
    wanted: dict[str, str | None] = {name: name for name in names if name in _OFFERED}
    if "episode" in names or (names and "base_url" not in wanted and names[0] not in wanted):
        wanted["episode" if "episode" in names else names[0]] = None
    if None not in wanted.values() and "base_url" not in wanted:
        raise InputError(f"agent.fn: {config.fn} must take the episode, or base_url")
    _check_binding("agent.fn", function, wanted | config.args)
    return wanted


def _check_binding(key: str, function: Callable[..., Any], given: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind(**given)
    except TypeError as error:
        others = f"episode, {', '.join(_OFFERED)} and " * (key == "agent.fn")
        raise InputError(f"{key}: {error}; it is given {others}agent.args") from None


async def _call_agent(
    function: Callable[..., Any],
    wanted: Mapping[str, str | None],
    args: Mapping[str, Any],
    episode: Episode,
) -> Any:
    given = {name: getattr(episode, what) if what else episode for name, what in wanted.items()}
    result = await threads.call(function, **given, **args)
    return None if isinstance(result, str) else result  # Text is its last answer, not a reward.


async def _run_tool_loop(max_turns: int, episode: Episode) -> None:
    messages = episode.messages
    for turn in range(1, max_turns + 1):
        reply = await episode.generate(messages)
        unread = [_UNREADABLE] * (reply.bad_call and reply.finished)
        if not reply.tool_calls and not unread:
            return
        if turn < max_turns:  # The model would never see the last turn's results.
            results = await asyncio.gather(*map(episode.call, reply.tool_calls))
            _extend(messages, reply.message, *results, *unread)
    raise EpisodeOver("max_turns")


async def _run_environment(make: Callable[[], Any], episode: Episode) -> None:
    environment, messages = await threads.call(make), episode.messages
    try:
        first = await _reset(environment, episode)
        text = None if first is None else as_text(first, "the environment's reset")
        question = messages[-2:][0] if messages[-1]["role"] == "assistant" else messages[-1]
        if text is not None and text != question["content"]:
            question["content"] += f"\n\n{await episode.observation(text)}"
        episode.reward, done = 0.0, False
        while not done:
            reply = await episode.generate(messages)
            stepped = await threads.call(environment.step, reply.text)
            observation, reward, done, info = _unpack_step(stepped)
            episode.reward += reward
            episode.info |= info
            if not done:
                content = await episode.observation(as_text(observation, "the environment's step"))
                _extend(messages, reply.message, {"role": "user", "content": content})
    finally:
        if hasattr(environment, "close"):
            await threads.call(environment.close)


def _extend(messages: list[Message], *more: Message) -> None:
    """Appends messages. They replace a prefilled answer, which the first of them includes."""
    messages[len(messages) - (messages[-1]["role"] == "assistant") :] = more


async def _reset(environment: Any, episode: Episode) -> Any:
    """Calls `reset` with those that it names of the row's columns, `row` and `seed`."""
    parameters = inspect.signature(environment.reset).parameters
    offered = {"seed": episode.seed} | episode.row | {"row": episode.row}
    given = {name: value for name, value in offered.items() if name in parameters}
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        given = episode.row | given
    result = await threads.call(environment.reset, **given)
    return result[0] if isinstance(result, tuple) else result


def _unpack_step(result: Any) -> tuple[Any, float, bool, Mapping[str, Any]]:
    match result:
        case (observation, reward, done):
            return observation, float(reward), bool(done), {}
        case (observation, reward, done, info):
            return observation, float(reward), bool(done), info or {}
        case (observation, reward, terminated, truncated, info):
            return observation, float(reward), bool(terminated or truncated), info or {}
    raise ValueError(f"step returned {shorten(repr(result), 80)}, not (observation, reward, done)")
