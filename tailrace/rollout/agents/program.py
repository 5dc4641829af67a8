"""What drives an episode: a loop over tool calls, the user's function, or an environment."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from tailrace.core import usercode
from tailrace.core.errors import InputError, shorten
from tailrace.core.objects.pickles import shown
from tailrace.core.recipe.agent import AgentConfig
from tailrace.rollout.agents import threads
from tailrace.rollout.agents.content import as_content, joined
from tailrace.rollout.agents.episode import Episode, Message
from tailrace.rollout.agents.tools import Tools
from tailrace.rollout.environments.server import Server

_OFFERED = ("row", "prompt", "messages", "answer", "base_url", "api_key", "seed")
_UNREADABLE = {"role": "tool", "content": "Error: a tool call could not be read; check its form"}


class Program:
    """Drives episodes. This one runs the model's tool calls until it answers without one.

    Every process that checks a recipe makes its program, which raises InputError if it cannot work.
    Only a worker goes on to call the async methods, all on the users' event loop.
    """

    uses_endpoint = False
    """Whether it reaches the model through `episode.base_url`."""

    gives_reward = True
    """False if it is known to return none, so that the recipe needs a reward."""

    def __init__(self, config: AgentConfig) -> None:
        self.config, self.tools = config, Tools(config)
        self.servers: list[Server] = []
        """Those that every episode needs. None starts while one of them is down."""
        self.policies: dict[str, str] = {}
        """The policies that it is known to call, by the key that names each."""

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """Every tool that an episode may be offered."""
        return self.tools.schemas

    def discover(self, is_patient: bool) -> None:
        """Called once `tools` is complete, to learn what only a server or a trial can tell."""

    def check_row(self, row: dict[str, Any]) -> None:
        """Raises ValueError for a row of the data that it cannot play."""

    async def close(self) -> None:
        """Called after the last episode."""
        await asyncio.gather(*(each.close() for each in self.servers))

    async def run(self, episode: Episode) -> Any:
        """Plays one episode, and may return its reward."""
        messages = episode.messages
        for _ in range(self.config.max_turns):
            reply = await episode.generate(messages)
            unread = [_UNREADABLE] * (reply.bad_call and reply.finished)
            if not reply.tool_calls and not unread:
                return None
            if episode.own_tools:  # They share a state, so their order matters.
                results = [await episode.call(each) for each in reply.tool_calls]
            else:
                results = await asyncio.gather(*map(episode.call, reply.tool_calls))
            extend(messages, reply.message, *results, *unread)
        await episode.generate(messages)  # It raises EpisodeOver, and records the limit.

    async def finish(self, episode: Episode) -> Any:
        """May return the reward of an episode with an `environment`, even after a limit."""


class FunctionProgram(Program):
    """`agent.fn`: the user's function, or an instance of the user's class, runs the episode."""

    uses_endpoint = True

    def __init__(self, config: AgentConfig) -> None:
        super().__init__(config)
        self._function, self._args = usercode.load("agent.fn", str(config.fn)), config.args
        if inspect.isclass(self._function):
            self._function, self._args = usercode.made("agent.fn", self._function, config.args), {}
        self._wanted = _parameters(self._function, str(config.fn), self._args)

    async def run(self, episode: Episode) -> Any:
        given = {n: getattr(episode, what) if what else episode for n, what in self._wanted.items()}
        result = await threads.call(self._function, **given, **self._args)
        return None if isinstance(result, str) else result  # Text is its last answer, not a reward.


class StepProgram(Program):
    """`agent.environment`: each answer is one `step` of an instance made for the episode."""

    def __init__(self, config: AgentConfig) -> None:
        super().__init__(config)
        kind = usercode.load("agent.environment", name := str(config.environment))
        for method in ("reset", "step") if inspect.isclass(kind) else ():
            if not callable(getattr(kind, method, None)):
                hint = "; for TRL's kind, set agent.environment_factory" * (method == "step")
                problem = f"{shown(name)} has no method {method}{hint}"
                raise InputError(f"agent.environment: {problem}")
        check_binding("agent.environment", kind, config.args)
        self._make = partial(kind, **config.args)

    async def run(self, episode: Episode) -> None:
        with closing(threads.OwnThread()) as thread:
            await _play_environment(await thread.call(self._make), thread, episode)


def _parameters(
    function: Callable[..., Any], name: str, args: Mapping[str, Any]
) -> dict[str, str | None]:
    """Maps each parameter to the episode's attribute to pass, or to None for the episode."""
    names = [each for each in inspect.signature(function).parameters if each not in args]
    wanted: dict[str, str | None] = {each: each for each in names if each in _OFFERED}
    if "episode" in names or (names and "base_url" not in wanted and names[0] not in wanted):
        wanted["episode" if "episode" in names else names[0]] = None
    if None not in wanted.values() and "base_url" not in wanted:
        raise InputError(f"agent.fn: {shown(name)} must take the episode, or base_url")
    check_binding("agent.fn", function, {**wanted, **args})
    return wanted


def check_binding(key: str, function: Callable[..., Any], given: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind(**given)
    except TypeError as error:
        others = f"episode, {', '.join(_OFFERED)} and " * (key == "agent.fn")
        raise InputError(f"{key}: {error}; it is given {others}agent.args") from None


async def _play_environment(environment: Any, thread: threads.OwnThread, episode: Episode) -> None:
    messages = episode.messages
    try:
        first = await thread.call(environment.reset, **_for_reset(environment, episode))
        first = first[0] if isinstance(first, tuple) else first
        seen = None if first is None else as_content(first, "the environment's reset")
        question = last_question(messages)
        if seen is not None and seen != question["content"]:
            gap = "\n\n" if question["content"] else ""
            question["content"] = joined(question["content"], gap, await episode.observation(seen))
        episode.reward, done = 0.0, False
        while not done:
            reply = await episode.generate(messages)
            stepped = await thread.call(environment.step, reply.text)
            observation, reward, done, info = _unpack_step(stepped)
            episode.reward += reward
            episode.info |= info
            if not done:
                seen = as_content(observation, "the environment's step")
                content = await episode.observation(seen)
                extend(messages, reply.message, {"role": "user", "content": content})
    finally:
        if hasattr(environment, "close"):
            await thread.call(environment.close)


def last_question(messages: list[Message]) -> Message:
    """The prompt's last message, apart from a prefilled answer."""
    return messages[-2:][0] if messages[-1]["role"] == "assistant" else messages[-1]


def extend(messages: list[Message], *more: Message) -> None:
    """Appends messages. They replace a prefilled answer, which the first of them includes."""
    messages[len(messages) - (messages[-1]["role"] == "assistant") :] = more


def _for_reset(environment: Any, episode: Episode) -> dict[str, Any]:
    """Those that `reset` names of the row's columns, `row` and `seed`."""
    parameters = inspect.signature(environment.reset).parameters
    offered = {"seed": episode.seed} | episode.row | {"row": episode.row}
    given = {name: value for name, value in offered.items() if name in parameters}
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        given = episode.row | given
    return given


def _unpack_step(result: Any) -> tuple[Any, float, bool, Mapping[str, Any]]:
    match result:
        case (observation, reward, done):
            return observation, float(reward), bool(done), {}
        case (observation, reward, done, info):
            return observation, float(reward), bool(done), info or {}
        case (observation, reward, terminated, truncated, info):
            return observation, float(reward), bool(terminated or truncated), info or {}
    raise ValueError(f"step returned {shorten(repr(result), 80)}, not (observation, reward, done)")
