"""Finding the tool calls in an answer. One that the model only thinks about is not made."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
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
"""The marks that open and close it."""
_MARKS = re.compile("|".join(map(re.escape, [OPENING, *REASONING, *REASONING.values()])))
_BEFORE_JSON = re.compile(r"\s*([\w.-]*)\s*(?=\{)")
_AFTER_JSON = re.compile(rf"\s*(?:{CLOSING}|(?={OPENING})|\Z)")
_DECODER = json.JSONDecoder()


class Said(NamedTuple):
    """An answer, with its special tokens."""

    text: str
    opened: str | None = None
    """The mark with which its prompt has begun the reasoning."""
    is_handed_over: bool = False
    """One of the user's stop strings ended it."""


class Parsed(NamedTuple):
    content: str
    calls: list[dict[str, Any]]
    """Each has a name and a dict of arguments."""
    malformed: bool = False


Parser = Callable[[Said], Parsed]


def opened_reasoning(prompt: str) -> str | None:
    ending = prompt.rstrip()
    return next((mark for mark in REASONING if ending.endswith(mark)), None)


def parse_tagged(said: Said, name_first: bool = False) -> Parsed:
    """JSON within `<tool_call>`. With `name_first`, also a name and then its arguments as JSON.

    A call is passed over as a whole, so that no tag within an argument counts.
    """
    text, awaited, at = said.text, REASONING.get(said.opened or ""), 0
    found: list[tuple[int, int, dict[str, Any] | None]] = []
    while mark := _MARKS.search(text, at):
        at = mark.end()
        if mark[0] == OPENING:
            call, at = _tagged_call(text, at, name_first)
            if awaited:
                continue
            if at == mark.end():
                body, closing, _ = text[at:].partition(CLOSING)
                at += len(body) + len(closing)
            found.append((mark.start(), at, call))
        elif awaited:
            awaited = None if mark[0] == awaited else awaited
        elif mark[0] in REASONING:
            awaited = REASONING[mark[0]]
        elif mark[0] == "</think>":  # Some models leave out the opening.
            found.clear()
    calls = [call for _, _, call in found if call]
    if not calls:
        return Parsed(text, [], malformed=bool(found))
    starts, ends = [0, *(end for _, end, _ in found)], [*(each[0] for each in found), len(text)]
    content = "".join(text[start:end] for start, end in zip(starts, ends, strict=True))
    return Parsed(content.rstrip(), calls, malformed=len(calls) < len(found))


def _tagged_call(text: str, at: int, name_first: bool) -> tuple[dict[str, Any] | None, int]:
    """The call that starts there, and its end; which is `at` itself if it is no JSON."""
    with suppress(ValueError, RecursionError):
        if (before := _BEFORE_JSON.match(text, at)) and (name_first or not before[1]):
            value, end = _DECODER.raw_decode(text, before.end())
            if after := _AFTER_JSON.match(text, end):
                call = {"name": before[1], "arguments": value} if before[1] else value
                return as_call(call), after.end()
    return None, at


def parse_json(said: Said, special: Sequence[str] = ()) -> Parsed:
    """An answer that is one object, after its reasoning and any of the `special` tokens."""
    start = answer_start(said)
    if start is None:
        return Parsed(said.text, [])
    rest = said.text[start:].strip()
    while mark := next((each for each in special if rest.startswith(each)), None):
        rest = rest.removeprefix(mark).lstrip()
    if call := as_call(rest):
        return Parsed(said.text[:start], [call])
    # Not any object with a name: it may be the answer itself.
    is_meant = re.match(r'(?s)\{\s*"(name|type)"(.*"(arguments|parameters|args)"|[^}]*\Z)', rest)
    return Parsed(said.text, [], malformed=bool(is_meant))


def parse_with(find: Callable[[str], Any], said: Said) -> Parsed:
    """By the user's function, which is given the marks of the reasoning without its words."""
    text, start = said.text, answer_start(said)
    if start is None and not said.is_handed_over:
        return Parsed(text, [])
    if start:
        opening = said.opened or next(each for each in REASONING if text.lstrip().startswith(each))
        text = ("" if said.opened else opening) + REASONING[opening] + text[start:]
    found = find(text) or ()
    calls = list(map(as_call, [found] if isinstance(found, dict) else found))
    return Parsed(said.text, [each for each in calls if each], malformed=not all(calls))


def answer_start(said: Said) -> int | None:
    """Where the reasoning at its start ends: 0 if there is none, and None if it never does."""
    text, opening, at = said.text, said.opened, 0
    while opening := opening or next(
        (each for each in REASONING if text[at:].lstrip().startswith(each)), None
    ):
        if (end := text.find(REASONING[opening], at)) < 0:
            return None
        at, opening = end + len(REASONING[opening]), None
    return at


def as_call(value: Any) -> dict[str, Any] | None:
    """Of a dict or its JSON. None if it is no call."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
        if isinstance(value, dict) and isinstance(value.get("name"), str):
            # Arguments under another key must not be taken for none.
            absent: Any = None if value.keys() - {"name", "type", "id"} else {}
            arguments = value.get("arguments", value.get("parameters", absent))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            call = {"name": value["name"], "arguments": arguments}
            json.dumps(call, ensure_ascii=False).encode()  # Half a surrogate pair is no text.
            return call if isinstance(arguments, dict) else None
    return None
