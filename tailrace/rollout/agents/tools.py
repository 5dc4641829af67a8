"""Plain typed functions as tools: their schemas, and calling them for a model."""

import asyncio
import inspect
import json
import re
import sys
import traceback
import typing
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from tailrace.core import usercode
from tailrace.core.config import AgentConfig
from tailrace.core.errors import InputError, describe, shorten
from tailrace.rollout.agents import threads
from tailrace.rollout.agents.python_tool import python_tool

MAX_RESULT_CHARACTERS = 1 << 20


class _Tool:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.function, self._signature = function, inspect.signature(function)
        hints = typing.get_type_hints(function, include_extras=True)
        parameters = self._signature.parameters
        if untyped := [each for each in parameters if each not in hints]:
            raise TypeError(f"its parameter {untyped[0]} has no type")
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
        self._tracebacks = 0
        for given in config.tools:
            name = given.rpartition(":")[2]
            if name in self._tools:
                raise InputError(f"agent.tools has two named {name}; rename one")
            if given == "python":
                function: Callable[..., Any] = python_tool(config)
            else:
                function = usercode.load("agent.tools", given, ["python"])
            try:
                self._tools[name] = _Tool(name, function)
            except (TypeError, ValueError, NameError) as error:
                raise InputError(f"agent.tools: {given} cannot be a tool: {error}") from None
        self.schemas = [each.schema for each in self._tools.values()]

    async def call(self, name: str, arguments: Any, events: Counter[str]) -> str:
        """On the users' loop. Whatever goes wrong is counted, and told to the model."""
        try:
            if (tool := self._tools.get(name)) is None:
                raise TypeError(f"there is no such tool; use {' or '.join(self._tools) or 'none'}")
            bound = tool.bind(arguments)
        except TypeError as error:
            events["bad_tool_call"] += 1
            return shorten(f"Error: {name}: {error}", 1000)
        if self._slots.locked():
            events["tool_queued"] += 1
        deadline = None
        try:
            async with self._slots, asyncio.timeout(self._timeout_s) as deadline:
                result = as_text(await threads.call(tool.function, **bound))
        except (Exception, SystemExit) as error:
            if deadline and deadline.expired():
                events["tool_timeout"] += 1
                return f"Error: {name} took over {self._timeout_s:g} s"
            events["tool_error"] += 1
            self._tracebacks += 1
            if self._tracebacks <= usercode.MAX_TRACEBACKS:
                traceback.print_exc(file=sys.stderr)
            return f"Error: {describe(error)}"
        return shorten(result, MAX_RESULT_CHARACTERS)


def as_text(value: Any) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return str(value)
