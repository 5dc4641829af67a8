"""Parsers that find the tool calls in an answer. A call within the reasoning is left out."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

OPENING, CLOSING = "<tool_call>", "</tool_call>"
REASONING = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "\u25c1think\u25b7": "\u25c1/think\u25b7",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|>",
}
"""The marks that open a model's reasoning, each with the mark that closes it."""
_BEFORE_JSON = re.compile(r"\s*([\w.-]*)\s*(?=\{)")
_AFTER_JSON = re.compile(rf"\s*(?:{CLOSING}|(?={OPENING})|\Z)")
_DECODER = json.JSONDecoder()


class RawAnswer(NamedTuple):
    """The text of an answer with its special tokens, as a parser takes it."""

    text: str
    opened: str | None = None
    """The mark with which the prompt has already opened the reasoning, if it has."""
    has_stop_string: bool = False
    end: str = ""
    """The token that ended the answer, which `text` lacks."""
    tools: Mapping[str, Mapping[str, Any]] = {}
    """The schema of the parameters of each tool on offer."""
    reasoning: Mapping[str, str] = REASONING


class ParsedAnswer(NamedTuple):
    """An answer split into its text and its calls, each with `name`, `arguments` and maybe `id`."""

    content: str
    calls: list[dict[str, Any]]
    malformed: bool = False


Found = tuple[list[dict[str, Any] | None], int]
"""The calls at one place of an answer, with None for a broken one, and where they end."""


def opened_reasoning(prompt: str, reasoning: Mapping[str, str] = REASONING) -> str | None:
    """The mark that opens the reasoning, if the prompt ends with one."""
    ending = prompt.rstrip()
    return next((mark for mark in reasoning if ending.endswith(mark)), None)


def without_last_marks(prompt: str, reasoning: Mapping[str, str]) -> str:
    """The prompt without the marks of reasoning at its end, which a history may not repeat."""
    marks, prompt = [*reasoning, *reasoning.values()], prompt.rstrip()
    while mark := next((each for each in marks if prompt.endswith(each)), None):
        prompt = prompt.removesuffix(mark).rstrip()
    return prompt


def scan(answer: RawAnswer, opening: str, read: Callable[[str, int], Found]) -> ParsedAnswer:
    """Has `read` read each place that matches the pattern `opening`, outside the reasoning.

    The search skips each call as a whole, so that a mark within an argument does not count.
    """
    text, reasoning, at = answer.text, answer.reasoning, 0
    closing_mark, openings = reasoning.get(answer.opened or ""), re.compile(opening)
    thinking = "|".join(map(re.escape, [*reasoning, *reasoning.values()]))
    marks = re.compile(f"(?P<reasoning>{thinking})|{opening}")
    found: list[tuple[int, Found]] = []
    while at < len(text) and (mark := marks.search(text, at)):
        at = max(mark.end(), mark.start() + 1)
        if mark["reasoning"] is None and closing_mark:
            # A call that is only begun here must not reach into the real one.
            following = openings.search(text, at)
            calls, end = read(text[: following.start() if following else None], mark.start())
            at = end if calls and all(calls) else at
        elif mark["reasoning"] is None:
            calls, end = read(text, mark.start())
            found += [(mark.start(), (calls, end))] * bool(calls)
            at = max(at, end)
        elif closing_mark:
            closing_mark = None if mark[0] == closing_mark else closing_mark
        elif mark[0] in reasoning:
            closing_mark = reasoning[mark[0]]
        elif mark[0] == "</think>":  # Some models leave out the opening.
            found.clear()
    calls = [call for _, (some, _) in found for call in some]
    if not any(calls):
        return ParsedAnswer(text, [], malformed=bool(calls))
    starts, ends = [0, *(end for _, (_, end) in found)], [*(each[0] for each in found), len(text)]
    content = "".join(text[start:end] for start, end in zip(starts, ends, strict=True))
    return ParsedAnswer(content.rstrip(), list(filter(None, calls)), malformed=not all(calls))


def parse_tagged(answer: RawAnswer, name_first: bool = False) -> ParsedAnswer:
    """Finds JSON within `<tool_call>`; with `name_first`, also a name and JSON arguments."""
    return scan(answer, OPENING, partial(_tagged_call, name_first))


def _tagged_call(name_first: bool, text: str, at: int) -> Found:
    at += len(OPENING)
    with suppress(ValueError, RecursionError):
        if (before := _BEFORE_JSON.match(text, at)) and (name_first or not before[1]):
            value, end = _DECODER.raw_decode(text, before.end())
            if after := _AFTER_JSON.match(text, end):
                call = {"name": before[1], "arguments": value} if before[1] else value
                return [as_call(call)], after.end()
    body, closing, _ = text[at:].partition(CLOSING)
    return [None], at + len(body) + len(closing)


def parse_json(answer: RawAnswer, special: Sequence[str] = ()) -> ParsedAnswer:
    """Reads an answer that is one JSON object, after its reasoning and any `special` tokens."""
    start = answer_start(answer)
    if start is None:
        return ParsedAnswer(answer.text, [])
    rest = answer.text[start:].strip()
    while mark := next((each for each in special if rest.startswith(each)), None):
        rest = rest.removeprefix(mark).lstrip()
    if call := as_call(rest):
        return ParsedAnswer(answer.text[:start], [call])
    # An object that merely has a name may be the answer itself, not a broken call.
    is_attempt = re.match(r'(?s)\{\s*"(name|type)"(.*"(arguments|parameters|args)"|[^}]*\Z)', rest)
    return ParsedAnswer(answer.text, [], malformed=bool(is_attempt))


def parse_custom(find: Callable[[str], Any], answer: RawAnswer) -> ParsedAnswer:
    """Has the user's function find the calls. It sees the reasoning's marks but not its words."""
    text, start = answer.text, answer_start(answer)
    if start is None and not answer.has_stop_string:
        return ParsedAnswer(text, [])
    if start:
        opening = answer.opened or next(
            each for each in answer.reasoning if text.lstrip().startswith(each)
        )
        text = ("" if answer.opened else opening) + answer.reasoning[opening] + text[start:]
    found = find(text) or ()
    calls = list(map(as_call, [found] if isinstance(found, dict) else found))
    return ParsedAnswer(answer.text, [each for each in calls if each], malformed=not all(calls))


def answer_start(answer: RawAnswer) -> int | None:
    """Where the opening reasoning ends: 0 if there is none, and None if it is never closed."""
    text, opening, at = answer.text, answer.opened, 0
    while opening := opening or next(
        (each for each in answer.reasoning if text[at:].lstrip().startswith(each)), None
    ):
        if (end := text.find(answer.reasoning[opening], at)) < 0:
            return None
        at, opening = end + len(answer.reasoning[opening]), None
    return at


def as_call(value: Any) -> dict[str, Any] | None:
    """Makes a call of a dict or its JSON. Returns None if it is not a valid one."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
        if isinstance(value, dict) and isinstance(value.get("name"), str):
            # Arguments under another key must not be taken for none.
            absent: Any = None if value.keys() - {"name", "type", "id"} else {}
            arguments = value.get("arguments", value.get("parameters", absent))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            call = {"name": value["name"], "arguments": arguments}
            json.dumps(call, ensure_ascii=False).encode()  # Raises for half a surrogate pair.
            return call if isinstance(arguments, dict) else None
    return None


def is_schema(tool: Any) -> bool:
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        return False
    function = tool.get("function", tool)
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def parameters_of(tool: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A tool's name, and the schema of its parameters."""
    function = tool.get("function", tool)
    schema = function.get("parameters")
    return function["name"], schema if isinstance(schema, dict) else {}
