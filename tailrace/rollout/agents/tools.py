"""Tools: describing a typed function to the model, and running calls within their limits."""

import asyncio
import inspect
import os
import re
import sys
import traceback
import typing
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, Self

import msgspec

from tailrace.core import usercode
from tailrace.core.errors import InputError, TailraceError, describe, shorten
from tailrace.core.objects.pickles import shown
from tailrace.core.processes import time_limit
from tailrace.core.recipe.agent import AgentConfig
from tailrace.core.secrets import redact
from tailrace.rollout.agents import threads
from tailrace.rollout.agents.content import NotTextError, as_content, is_from
from tailrace.rollout.agents.episode import Content, EpisodeOver, Tool
from tailrace.rollout.agents.python_tool import python_tool
from tailrace.rollout.agents.threads import EpisodeClock
from tailrace.rollout.environments.server_tools import ServerTool, ToolError

MAX_RESULT_CHARACTERS = 1 << 20
PROGRAMS_PER_CORE = 4
"""Concurrent calls of the `python` tool. More would use up their time waiting for a core."""
Caller = Callable[..., Awaitable[Any]]
"""Calls a function with arguments, as `threads.call` does."""
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Tools:
    """The tools that all episodes share, and the limits on the time and concurrency of calls."""

    def __init__(self, config: AgentConfig) -> None:
        self._tools: dict[str, Tool] = {}
        self._timeout_s = config.tool_timeout_s
        self._slots = asyncio.Semaphore(config.tool_concurrency)
        self._slots_by_tool: dict[str, asyncio.Semaphore] = {}
        self._tracebacks = 0
        self.with_images: list[str] = []
        """The names of those that are declared to return an image."""
        for given in config.tools:
            name = given.rpartition(":")[2]
            if given == "python":
                function: Callable[..., Any] = python_tool(config)
                cores = len(os.sched_getaffinity(0))
                self._slots_by_tool[name] = asyncio.Semaphore(PROGRAMS_PER_CORE * cores)
            else:
                function = usercode.load("agent.tools", given, ["python"])
            tool = FunctionTool.checked(f"agent.tools: {shown(given)}", name, function)
            self.add("agent.tools", tool)
            self.with_images += [name] * tool.returns_images

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return [each.schema for each in self._tools.values()]

    def add(self, key: str, tool: Tool) -> None:
        """Offers one more tool. Raises InputError, naming the recipe's `key`, for a taken name."""
        if (name := tool.schema["function"]["name"]) in self._tools:
            raise InputError(f"{key} has two named {name}; rename one")
        self._tools[name] = tool

    async def call(
        self,
        name: str,
        arguments: Any,
        own: Mapping[str, Tool],
        events: Counter[str],
        clock: EpisodeClock,
    ) -> Content:
        """Runs a call on the users' loop. A failure is counted, and its text is the result.

        `own` has the tools of this episode alone. Raises NotTextError for a result that the model
        could not read, and EpisodeOver if the tool does.
        """
        try:
            if (tool := own.get(name) or self._tools.get(name)) is None:
                known = " or ".join([*self._tools, *own]) or "none"
                raise TypeError(f"there is no such tool; use {known}")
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
                        return await self._run(name, tool, bound, events)
            except TimeoutError:
                events["tool_timeout"] += 1
        if isinstance(tool, ServerTool):
            await tool.after_timeout()
        return f"Error: {name} took over {self._timeout_s:g} s"

    async def _run(
        self, name: str, tool: Tool, arguments: dict[str, Any], events: Counter[str]
    ) -> Content:
        try:
            content = as_content(await tool.run(arguments), f"the tool {name}")
            return _shortened(content) if isinstance(content, str) else [*map(_shortened, content)]
        except (NotTextError, TailraceError, EpisodeOver):
            raise
        except ToolError as error:
            events["tool_error"] += 1
            return shorten(redact(f"Error: {error}"), MAX_RESULT_CHARACTERS)
        except (Exception, SystemExit) as error:
            events["tool_error"] += 1
            self._tracebacks += 1
            if self._tracebacks <= usercode.MAX_TRACEBACKS:
                print(redact(traceback.format_exc()), end="", file=sys.stderr)
            return redact(f"Error: {describe(error)}")


def _shortened(part: Any) -> Any:
    return shorten(part, MAX_RESULT_CHARACTERS) if isinstance(part, str) else part


class FunctionTool:
    """One function, and the schema that is made from its types and docstring."""

    def __init__(self, name: str, function: Callable[..., Any], call: Caller) -> None:
        self._call = call
        self._function, signature = function, inspect.signature(function)
        # What a partial has fixed is not the model's to set.
        fixed = function.keywords if isinstance(function, partial) else {}
        parameters = {n: each for n, each in signature.parameters.items() if n not in fixed}
        self._signature = signature.replace(parameters=list(parameters.values()))
        hints = typing.get_type_hints(function := _definition(function), include_extras=True)
        if untyped := [each for each in parameters if each not in hints]:
            raise TypeError(f"its parameter {untyped[0]} has no type")
        if odd := [n for n, each in parameters.items() if each.kind not in _BY_NAME]:
            raise TypeError(f"its parameter {odd[0]} cannot be given by name")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("it yields; return its text")
        if is_from("matplotlib", hints.get("return")):
            raise TypeError("it returns a figure; return it as a PIL image")
        self.returns_images = is_from("PIL", hints.get("return"))
        self._types = {each: hints[each] for each in parameters}
        is_special = function.__name__ in ("__call__", "__init__") and not function.__doc__
        text = inspect.getdoc(self._function if is_special else function) or ""
        try:
            schemas, shared = msgspec.json.schema_components(self._types.values())
        except TypeError as error:
            cause = str(error).partition(" - ")[0]
            raise TypeError(f"{cause}; use plain types, a dataclass or a TypedDict") from None
        properties = {}
        for each, schema in zip(parameters, schemas, strict=True):
            properties[each] = _with_type(schema)
            if match := re.search(rf"^( +){each}(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", text, re.M):
                properties[each] |= _described(" ".join(match[2].split()))
        required = [n for n, each in parameters.items() if each.default is each.empty]
        arguments = {"type": "object", "properties": properties, "required": required}
        described = {
            "name": name,
            "description": re.split(r"^(?:Args|Returns|Raises):", text, flags=re.M)[0].strip(),
            "parameters": arguments | ({"$defs": shared} if shared else {}),
        }
        self.schema = {"type": "function", "function": described}

    @classmethod
    def checked(
        cls, source: str, name: str, function: Callable[..., Any], call: Caller = threads.call
    ) -> Self:
        """Raises InputError, naming the `source`, for a function that cannot be described."""
        try:
            return cls(name, function, call)
        except (TypeError, ValueError, NameError) as error:
            raise InputError(f"{source} cannot be a tool: {error}") from None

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

    async def run(self, arguments: dict[str, Any]) -> Any:
        return await self._call(self._function, **arguments)


def _described(text: str) -> dict[str, Any]:
    """A parameter's description. As in transformers, `(choices: [...])` at its end is an enum."""
    if found := re.fullmatch(r"(.*?) *\(choices: *(\[.*\])\)", text, re.IGNORECASE):
        with suppress(msgspec.DecodeError):
            return {"enum": msgspec.json.decode(found[2]), "description": found[1]}
    return {"description": text}


def _with_type(schema: dict[str, Any]) -> dict[str, Any]:
    """Adds a type to an enum of strings, since some templates read every parameter's type."""
    words = "enum" in schema and all(isinstance(each, str) for each in schema["enum"])
    return {"type": "string", **schema} if words else dict(schema)


def _definition(function: Any) -> Any:
    """The function or method that has the types and the docstring of this callable."""
    if isinstance(function, partial):
        return _definition(function.func)
    if inspect.isclass(function):
        return function.__init__
    return function if inspect.isroutine(function) else function.__call__
