"""Typed functions as tools: their schemas, running a model's calls, and the results as text."""

import asyncio
import inspect
import json
import os
import re
import sys
import traceback
import typing
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Any, get_args

import msgspec

from tailrace.core import usercode
from tailrace.core.errors import InputError, TailraceError, describe, shorten
from tailrace.core.processes import time_limit
from tailrace.core.recipe.config import AgentConfig
from tailrace.rollout.agents import threads
from tailrace.rollout.agents.python_tool import python_tool
from tailrace.rollout.agents.threads import EpisodeClock

MAX_RESULT_CHARACTERS = 1 << 20
PROGRAMS_PER_CORE = 4
"""Concurrent calls of the `python` tool. More would use up their time waiting for a core."""
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_SCALAR = str | int | float | None
_ADDRESS = re.compile(r"<.* at 0x[0-9a-fA-F]+>", re.DOTALL)
_MEDIA_PART = re.compile(r"(input_|output_)?(image|audio|video)(_url)?")
_MEDIA_KEYS = frozenset(["data", "source", "bytes"])
_MEDIA_LIBRARIES = ("PIL", "matplotlib")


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

    async def call(
        self, name: str, arguments: Any, events: Counter[str], clock: EpisodeClock
    ) -> str:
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

    async def _run(self, name: str, arguments: dict[str, Any], events: Counter[str]) -> str:
        try:
            result = await threads.call(self._tools[name].function, **arguments)
            return shorten(as_text(result, f"the tool {name}"), MAX_RESULT_CHARACTERS)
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
        if _is_media(hints.get("return")):
            raise TypeError("it returns a picture, and the model reads only text")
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
        super().__init__(f"{source} gives {what}, which the model cannot read; return text")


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
        kind = value.get("type")
        is_part = isinstance(kind, str) and _MEDIA_PART.fullmatch(kind)
        if is_part and (kind in value or not _MEDIA_KEYS.isdisjoint(value)):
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
    if _is_media(type(value)) or _ADDRESS.fullmatch(text := str(value)):
        raise NotTextError(source, f"an object of the type {type(value).__name__}")
    return text


def _is_media(kind: Any) -> bool:
    """Whether a type or annotation stands for a picture."""
    library = str(getattr(kind, "__module__", "")).partition(".")[0]
    return library in _MEDIA_LIBRARIES or any(map(_is_media, get_args(kind)))
