"""Plain typed functions as tools: their schemas, and calling them for a model."""

import asyncio
import inspect
import os
import re
import sys
import traceback
import typing
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

import msgspec

from tailrace.core import usercode
from tailrace.core.config import AgentConfig
from tailrace.core.errors import InputError, TailraceError, describe, shorten
from tailrace.core.timeouts import time_limit
from tailrace.rollout.agents import threads
from tailrace.rollout.agents.clock import Clock
from tailrace.rollout.agents.python_tool import python_tool
from tailrace.rollout.agents.results import NotTextError, as_text, is_media

MAX_RESULT_CHARACTERS = 1 << 20
PROGRAMS_PER_CORE = 4
"""Of the `python` tool at once. More would spend their time limits on waiting for a core."""
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class _Tool:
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
        if is_media(hints.get("return")):
            raise TypeError("it returns a picture, and the model reads only text")
        self._types = {each: hints[each] for each in parameters}
        text = inspect.getdoc(function) or ""
        schemas, shared = msgspec.json.schema_components(self._types.values())
        properties = {}
        for each, schema in zip(parameters, schemas, strict=True):
            properties[each] = _spelled_out(schema)
            if said := re.search(rf"^( +){each}(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", text, re.M):
                properties[each]["description"] = " ".join(said[2].split())
        required = [n for n, each in parameters.items() if each.default is each.empty]
        arguments = {"type": "object", "properties": properties, "required": required}
        described = {
            "name": name,
            "description": re.split(r"^(?:Args|Returns|Raises):", text, flags=re.M)[0].strip(),
            "parameters": arguments | ({"$defs": shared} if shared else {}),
        }
        self.schema = {"type": "function", "function": described}

    def bind(self, arguments: Any) -> dict[str, Any]:
        """Raises TypeError for what the model should not have sent."""
        given = self._signature.bind(**arguments).arguments
        converted = {}
        for name, value in given.items():
            try:
                converted[name] = msgspec.convert(value, self._types[name], strict=False)
            except msgspec.ValidationError as error:
                raise TypeError(f"{name}: {error}") from None
        return converted


def _spelled_out(schema: dict[str, Any]) -> dict[str, Any]:
    """Some chat templates read the type of every parameter."""
    words = "enum" in schema and all(isinstance(each, str) for each in schema["enum"])
    return {"type": "string", **schema} if words else dict(schema)


class Tools:
    def __init__(self, config: AgentConfig) -> None:
        self._tools: dict[str, _Tool] = {}
        self._timeout_s, self._slots = (
            config.tool_timeout_s,
            asyncio.Semaphore(config.tool_concurrency),
        )
        self._own_slots: dict[str, asyncio.Semaphore] = {}
        self._tracebacks = 0
        for given in config.tools:
            name = given.rpartition(":")[2]
            if name in self._tools:
                raise InputError(f"agent.tools has two named {name}; rename one")
            if given == "python":
                function: Callable[..., Any] = python_tool(config)
                cores = len(os.sched_getaffinity(0))
                self._own_slots[name] = asyncio.Semaphore(PROGRAMS_PER_CORE * cores)
            else:
                function = usercode.load("agent.tools", given, ["python"])
            try:
                self._tools[name] = _Tool(name, function)
            except (TypeError, ValueError, NameError) as error:
                raise InputError(f"agent.tools: {given} cannot be a tool: {error}") from None
        self.schemas = [each.schema for each in self._tools.values()]

    async def call(self, name: str, arguments: Any, events: Counter[str], clock: Clock) -> str:
        """On the users' loop. What goes wrong is counted, and told to the model.

        Raises NotTextError for a result that it could not read.
        """
        try:
            if (tool := self._tools.get(name)) is None:
                raise TypeError(f"there is no such tool; use {' or '.join(self._tools) or 'none'}")
            bound = tool.bind(arguments)
        except TypeError as error:
            events["bad_tool_call"] += 1
            return shorten(f"Error: {name}: {error}", 1000)
        slots = list(filter(None, [self._own_slots.get(name), self._slots]))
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
