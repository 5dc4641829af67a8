"""What drives an episode: the user's function, an environment, or a loop over typed tools."""

import asyncio
import copy
import inspect
import json
import os
import re
import sys
import traceback
import typing
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import msgspec

from tailrace.core import usercode
from tailrace.core.errors import InputError, TailraceError, describe, shorten
from tailrace.core.processes import time_limit
from tailrace.core.recipe.config import AgentConfig
from tailrace.rollout.agents import threads
from tailrace.rollout.agents.episode import Content, Episode, EpisodeOver, Message
from tailrace.rollout.agents.python_tool import python_tool
from tailrace.rollout.agents.threads import EpisodeClock
from tailrace.rollout.data.images import is_image_file, is_pixels

MAX_RESULT_CHARACTERS = 1 << 20
PROGRAMS_PER_CORE = 4
"""Concurrent calls of the `python` tool. More would use up their time waiting for a core."""
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_SCALAR = str | int | float | None
_ADDRESS = re.compile(r"<.* at 0x[0-9a-fA-F]+>", re.DOTALL)
_MEDIA_PART = re.compile(r"(input_|output_)?(image|audio|video)(_url)?")
_MEDIA_KEYS = frozenset(["data", "source", "bytes", "base64", "image_url"])
_OFFERED = ("row", "prompt", "messages", "answer", "base_url", "api_key", "seed")
_UNREADABLE = {"role": "tool", "content": "Error: a tool call could not be read; check its form"}


class Tools:
    """The tools of `agent.tools`, and the limits on their time and concurrency."""

    def __init__(self, config: AgentConfig) -> None:
        self._tools: dict[str, _Tool] = {}
        self._timeout_s = config.tool_timeout_s
        self._slots = asyncio.Semaphore(config.tool_concurrency)
        self._slots_by_tool: dict[str, asyncio.Semaphore] = {}
        self._tracebacks = 0
        for given in config.tools:
            name = given.rpartition(":")[2]
            if name in self._tools:
                raise InputError(f"agent.tools has two named {name}; rename one")
            if given == "python":
                function: Callable[..., Any] = python_tool(config)
                cores = len(os.sched_getaffinity(0))
                self._slots_by_tool[name] = asyncio.Semaphore(PROGRAMS_PER_CORE * cores)
            else:
                function = usercode.load("agent.tools", given, ["python"])
            try:
                self._tools[name] = _Tool(name, function)
            except (TypeError, ValueError, NameError) as error:
                raise InputError(f"agent.tools: {given} cannot be a tool: {error}") from None
        self.schemas = [each.schema for each in self._tools.values()]
        self.with_images = [name for name, each in self._tools.items() if each.returns_images]

    async def call(
        self, name: str, arguments: Any, events: Counter[str], clock: EpisodeClock
    ) -> Content:
        """Runs a call on the users' loop. A failure is counted, and its text is the result.

        Raises NotTextError for a result that the model could not read.
        """
        try:
            if (tool := self._tools.get(name)) is None:
                raise TypeError(f"there is no such tool; use {' or '.join(self._tools) or 'none'}")
            bound = tool.bind(arguments)
        except TypeError as error:
            events["bad_tool_call"] += 1
            return shorten(f"Error: {name}: {error}", 1000)
        slots = list(filter(None, [self._slots_by_tool.get(name), self._slots]))
        if any(each.locked() for each in slots):
            events["tool_queued"] += 1
        async with AsyncExitStack() as held:
            with clock.doing("queue"):
                for each in slots:
                    await held.enter_async_context(each)
            try:
                with clock.doing("tool"):
                    async with time_limit(self._timeout_s):
                        return await self._run(name, bound, events)
            except TimeoutError:
                events["tool_timeout"] += 1
                return f"Error: {name} took over {self._timeout_s:g} s"

    async def _run(self, name: str, arguments: dict[str, Any], events: Counter[str]) -> Content:
        try:
            result = await threads.call(self._tools[name].function, **arguments)
            content = as_content(result, f"the tool {name}")
            return _shortened(content) if isinstance(content, str) else [*map(_shortened, content)]
        except (NotTextError, TailraceError):
            raise
        except (Exception, SystemExit) as error:
            events["tool_error"] += 1
            self._tracebacks += 1
            if self._tracebacks <= usercode.MAX_TRACEBACKS:
                traceback.print_exc(file=sys.stderr)
            return f"Error: {describe(error)}"


class _Tool:
    """One function, and the schema that is made from its types and docstring."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.function, self._signature = function, inspect.signature(function)
        hints = typing.get_type_hints(function, include_extras=True)
        parameters = self._signature.parameters
        if untyped := [each for each in parameters if each not in hints]:
            raise TypeError(f"its parameter {untyped[0]} has no type")
        if odd := [n for n, each in parameters.items() if each.kind not in _BY_NAME]:
            raise TypeError(f"its parameter {odd[0]} cannot be given by name")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("it yields; return its text")
        if _is_from("matplotlib", hints.get("return")):
            raise TypeError("it returns a figure; return it as a PIL image")
        self.returns_images = _is_from("PIL", hints.get("return"))
        self._types = {each: hints[each] for each in parameters}
        text = inspect.getdoc(function) or ""
        schemas, shared = msgspec.json.schema_components(self._types.values())
        properties = {}
        for each, schema in zip(parameters, schemas, strict=True):
            properties[each] = _with_type(schema)
            if match := re.search(rf"^( +){each}(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", text, re.M):
                properties[each]["description"] = " ".join(match[2].split())
        required = [n for n, each in parameters.items() if each.default is each.empty]
        arguments = {"type": "object", "properties": properties, "required": required}
        described = {
            "name": name,
            "description": re.split(r"^(?:Args|Returns|Raises):", text, flags=re.M)[0].strip(),
            "parameters": arguments | ({"$defs": shared} if shared else {}),
        }
        self.schema = {"type": "function", "function": described}

    def bind(self, arguments: Any) -> dict[str, Any]:
        """Converts the model's arguments to their types. Raises TypeError for a wrong one."""
        given = self._signature.bind(**arguments).arguments
        converted = {}
        for name, value in given.items():
            try:
                converted[name] = msgspec.convert(value, self._types[name], strict=False)
            except msgspec.ValidationError as error:
                raise TypeError(f"{name}: {error}") from None
        return converted


def _with_type(schema: dict[str, Any]) -> dict[str, Any]:
    """Adds a type to an enum of strings, since some templates read every parameter's type."""
    words = "enum" in schema and all(isinstance(each, str) for each in schema["enum"])
    return {"type": "string", **schema} if words else dict(schema)


class NotTextError(ValueError):
    def __init__(self, source: str, what: str) -> None:
        super().__init__(
            f"{source} gives {what}, which the model cannot read; "
            "return text, a PIL image or a list of those"
        )


def as_content(value: Any, source: str) -> Content:
    """A result's text or, if it has images, a list of texts and images. May raise NotTextError."""
    if _is_image(value):
        value = [value]
    elif isinstance(value, dict) and any(map(_has_images, value.values())):
        images = {key: each for key, each in value.items() if _has_images(each)}
        rest = {key: each for key, each in value.items() if key not in images}
        lists = (each if isinstance(each, list | tuple) else [each] for each in images.values())
        value = [image for each in lists for image in each] + [rest] * bool(rest)
    if not _has_images(value):
        is_parts = isinstance(value, list) and value and all(map(_is_text_part, value))
        return "".join(each["text"] for each in value) if is_parts else as_text(value, source)
    # An image is copied, since an environment may go on drawing on it.
    return [
        copy.deepcopy(e) if _is_image(e) else e["text"] if _is_text_part(e) else as_text(e, source)
        for e in value
    ]


def _is_image(value: Any) -> bool:
    return is_pixels(value) or is_image_file(value) or "image" in (_media_type(value) or "")


def _has_images(value: Any) -> bool:
    return any(map(_is_image, value if isinstance(value, list | tuple) else [value]))


def _is_text_part(value: Any) -> bool:
    is_part = isinstance(value, dict) and value.keys() == {"type", "text"}
    return is_part and value["type"] == "text" and isinstance(value["text"], str)


def _media_type(value: Any) -> str | None:
    """The type of a part of a message that holds an image, audio or video."""
    kind = value.get("type") if isinstance(value, dict) else None
    if not (isinstance(kind, str) and _MEDIA_PART.fullmatch(kind)):
        return None
    is_held = kind in value or not _MEDIA_KEYS.isdisjoint(value)
    # A search result or a folder's listing may have that type too, with a URL or a path as text.
    is_given = isinstance(value.get("path"), os.PathLike) or str(value.get("url"))[:5] == "data:"
    return kind if is_held or is_given else None


def _shortened(part: Any) -> Any:
    return shorten(part, MAX_RESULT_CHARACTERS) if isinstance(part, str) else part


def as_text(value: Any, source: str) -> str:
    """The text of a result; JSON for lists and dicts. Raises NotTextError if there is none."""
    plain = _plain(value, source)
    if isinstance(value, tuple):
        return str(value)  # With the names of its fields, if it has any.
    return json.dumps(plain, ensure_ascii=False) if isinstance(plain, dict | list) else str(plain)


def _plain(value: Any, source: str) -> Any:
    if isinstance(value, _SCALAR):
        return value
    if isinstance(value, dict):
        if kind := _media_type(value):
            raise NotTextError(source, f"a part of the type {kind}")
        keys = (key if isinstance(key, _SCALAR) else str(key) for key in value)
        return {key: _plain(each, source) for key, each in zip(keys, value.values(), strict=True)}
    if isinstance(value, list | tuple):
        return [_plain(each, source) for each in value]
    if isinstance(value, bytes | bytearray):
        with suppress(UnicodeDecodeError):
            return value.decode()
        raise NotTextError(source, "bytes that are not UTF-8")
    if hasattr(value, "dtype") and hasattr(value, "tolist") and not hasattr(value, "index"):
        if len(value.shape) >= 3 and min(value.shape[-3:-1]) > 1 and "uint8" in str(value.dtype):
            raise NotTextError(source, "an array of pixels")
        return _plain(value.tolist(), source)  # Its `str` would leave out the middle.
    is_picture = _is_from("PIL", type(value)) or _is_from("matplotlib", type(value))
    if is_picture or _ADDRESS.fullmatch(text := str(value)):
        raise NotTextError(source, f"an object of the type {type(value).__name__}")
    return text


def _is_from(library: str, kind: Any) -> bool:
    """Whether a type, or one within an annotation, is that library's."""
    package = str(getattr(kind, "__module__", "")).partition(".")[0]
    return package == library or any(_is_from(library, each) for each in get_args(kind))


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
        seen = None if first is None else as_content(first, "the environment's reset")
        question = messages[-2:][0] if messages[-1]["role"] == "assistant" else messages[-1]
        if seen is not None and seen != question["content"]:
            question["content"] = _joined(question["content"], await episode.observation(seen))
        episode.reward, done = 0.0, False
        while not done:
            reply = await episode.generate(messages)
            stepped = await threads.call(environment.step, reply.text)
            observation, reward, done, info = _unpack_step(stepped)
            episode.reward += reward
            episode.info |= info
            if not done:
                seen = as_content(observation, "the environment's step")
                content = await episode.observation(seen)
                _extend(messages, reply.message, {"role": "user", "content": content})
    finally:
        if hasattr(environment, "close"):
            await threads.call(environment.close)


def _joined(first: Content, second: Content) -> Content:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [part for e in (first, "\n\n", second) for part in ([e] if isinstance(e, str) else e)]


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
