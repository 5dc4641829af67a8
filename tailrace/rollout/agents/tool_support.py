"""What a chat template does with tools, found out by having it render a made-up exchange."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from tailrace.models.tokenizer import Tokenizer
from tailrace.rollout.agents.calls import (
    CLOSING,
    OPENING,
    Said,
    answer_start,
    as_call,
    parse_tagged,
)
from tailrace.rollout.agents.episode import Message

_NAME, _VALUE, _SAID, _RESULT = "probe_tool", "probe value", "probe answer", "probe result"
_QUESTION = {"role": "user", "content": "probe question"}
_CALL = {"name": _NAME, "arguments": {"text": _VALUE}}
_TEXT = {"text": {"type": "string", "description": "A text."}}
_PARAMETERS = {"type": "object", "properties": _TEXT, "required": ["text"]}
_TOOL = {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS}

_EXAMPLE = re.compile(rf"{OPENING}((?:(?!{OPENING}).)*?){CLOSING}", re.DOTALL)
_NO_EXAMPLE = re.compile(r"[\s.\u2026]*|\s*(and|tags?)\b.*", re.DOTALL)
_OBJECT = re.compile(
    r"""\s*\{(?=.*['"]name['"])(?=.*['"](arguments|parameters)['"]).*\}\s*""", re.S
)
_BARE_OBJECT = re.compile(rf'\w[:.]?\s+\{{"name": (?!"{_NAME})[^\n]*?"parameters": ')


class ToolSupport:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tools = [{"type": "function", "function": _TOOL}]
        self.lists_tools = _NAME in self._render()
        if not self.lists_tools:
            self._tools = []
        self._prompt = self._render()
        called, spoken = self._exchange(_calling(_CALL)), self._exchange(_saying())
        unlisted = self._exchange(_calling(_CALL | {"name": "other_tool"}))
        self.writes_calls = _VALUE in called or "other_tool" in unlisted
        self.shows_results = _RESULT in spoken and _SAID in spoken
        """Also after a message that has its call as mere text."""
        after = _squeezed(spoken.partition(_SAID)[2])
        is_alike = self.shows_results and _squeezed(called).endswith(after)
        # A call that is mere text gives its result no name.
        is_alike = is_alike and _NAME not in after
        self.needs_calls = self.writes_calls and _RESULT in called and not is_alike
        """It shows a result as it should only after a message with `tool_calls`."""
        self.has_system = _SAID in self._render(first={"role": "system", "content": _SAID})
        self.after_answer = self._render(_saying(), _QUESTION).partition(_SAID)[2].lstrip()
        turns = [self._turn(text) for text in (called, unlisted)]
        self.call_opening = commonprefix(turns).split("</think>")[-1].strip()  # noqa: RUF071
        self.format = self._format(turns[0])
        """The built-in way to read this model's calls, if there is one."""

    def as_written(self, message: Message, end_marks: Sequence[str]) -> str | None:
        """How a history has a message with calls, between the prompt and the token that ends it."""
        text = self._exchange(message)
        if not text.startswith(self._prompt):
            return None
        turn = text[len(self._prompt) :].partition(_RESULT)[0]
        end = max((turn.rfind(mark) for mark in end_marks), default=-1)
        return turn[:end] if end >= 0 else None

    def _format(self, turn: str) -> str | None:
        """By the calls that it writes, or else by those that it asks for."""
        examples = [e for e in _EXAMPLE.findall(self._prompt) if not _NO_EXAMPLE.fullmatch(e)]
        if not all(map(_OBJECT.fullmatch, examples)):
            return None
        if self.writes_calls:
            return self._format_written(turn)
        if not self.lists_tools:
            return "hermes"  # It is told so in words.
        if OPENING in self._prompt:
            return "hermes" if examples or "json" in self._prompt.lower() else None
        return "json" if _BARE_OBJECT.search(self._prompt) else None

    def _format_written(self, turn: str) -> str | None:
        # Several calls may be written in another way than one, unless they are refused.
        twice = self._turn(self._exchange(_calling(_CALL, _CALL)))
        for name_first, name in enumerate(("hermes", "name_first")):
            one, two = (parse_tagged(Said(each), bool(name_first)) for each in (turn, twice))
            if one.calls == [_CALL] and (_CALL in two.calls or not twice):
                return name
        with suppress(ValueError):
            bare = turn[answer_start(Said(turn)) or 0 :].lstrip().removeprefix("<|python_tag|>")
            if as_call(json.JSONDecoder().raw_decode(bare)[0]) == _CALL:
                return "json"
        return None

    def _turn(self, text: str) -> str:
        """From where the model begins."""
        shared = commonprefix([self._prompt, text])  # noqa: RUF071
        return text[len(re.sub(r"<[^<>\s]*\Z", "", shared)) :]

    def _exchange(self, message: Message) -> str:
        result = {"role": "tool", "name": _NAME, "content": _RESULT}
        calls = message.get("tool_calls") or _calling(_CALL)["tool_calls"]
        return self._render(message, *(result | {"tool_call_id": each["id"]} for each in calls))

    def _render(self, *messages: Message, first: Message | None = None) -> str:
        """The question and these. Empty if the template refuses them."""
        with suppress(ValueError):
            history = [*filter(None, [first]), _QUESTION, *messages]
            return self._tokenizer.render(history, self._tools)
        return ""


def _saying() -> Message:
    return {"role": "assistant", "content": _SAID}


def _calling(*calls: dict[str, Any]) -> Message:
    made = [{"id": f"call{n:05}", "type": "function", "function": c} for n, c in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": made}


def _squeezed(text: str) -> str:
    return "".join(text.split())
