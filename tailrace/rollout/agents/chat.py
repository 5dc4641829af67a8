"""Tools in a conversation: showing them, their calls and their results to the model."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from tailrace.core import usercode
from tailrace.core.errors import InputError
from tailrace.core.recipe.config import AgentConfig
from tailrace.core.records import Prompt
from tailrace.models.tokenizer import Formatted, Tokenizer
from tailrace.rollout.agents.calls import (
    CLOSING,
    OPENING,
    Parsed,
    Parser,
    Said,
    answer_start,
    as_call,
    parse_json,
    parse_tagged,
    parse_with,
)
from tailrace.rollout.agents.episode import Message
from tailrace.rollout.data.columns import Item, as_messages

# What a chat template does with tools, found out by having it render a made-up exchange.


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


_INSTRUCTIONS = {
    "hermes": f'\nTo use one, write\n{OPENING}{{"name": ..., "arguments": {{...}}}}{CLOSING}',
    "json": '\nTo use one, answer with nothing but\n{"name": ..., "arguments": {...}}',
}


class Chat:
    def __init__(self, tokenizer: Tokenizer, config: AgentConfig, tools: Sequence[Any]) -> None:
        """`tools` are the recipe's own."""
        self.tokenizer, self._config, self._tools = tokenizer, config, tools
        self._special = sorted(tokenizer.special_tokens, key=len, reverse=True)
        given = config.tool_format
        self._find = usercode.load("agent.tool_format", given) if given and ":" in given else None
        if tools:
            self.check_format("agent.tools")

    @cached_property
    def support(self) -> ToolSupport:
        return ToolSupport(self.tokenizer)

    @cached_property
    def _format(self) -> str | None:
        return self._config.tool_format or self.support.format

    @cached_property
    def _parser(self) -> Parser | None:
        if self._find:
            return partial(parse_with, self._find)
        parsers: dict[str | None, Parser] = {
            "hermes": parse_tagged,
            "name_first": partial(parse_tagged, name_first=True),
            "json": partial(parse_json, special=self._special),
        }
        return parsers.get(self._format)

    @property
    def is_tagged(self) -> bool:
        """Whether a call shows by its tag, even in text without special tokens."""
        return self._format in ("hermes", "name_first") and OPENING not in self._special

    def check_format(self, key: str) -> None:
        """Raises InputError unless this model's calls can be read. `key` has given the tools."""
        if not self.tokenizer.template:
            raise InputError(f"{key}: tools need a model with a chat template")
        if self._parser is None:
            raise InputError(
                f"{key}: this model's chat template has tool calls in a form that no built-in "
                "parser reads; set agent.tool_format to a file.py:function that finds them"
            )

    def tools_of(self, item: Item) -> list[dict[str, Any]]:
        """The schemas that a row's episodes show, unless their agent has others."""
        return item.tools_with(self._tools, must_run=not self._config.fn)

    def encode(self, item: Item) -> list[int]:
        """A row's prompt, as the first turn will have it."""
        tools = self.tools_of(item)
        if not item.is_raw:
            self.tokenizer.check_row(item.prompt)
        if self._config.is_set and not self._config.fn:
            if not self.tokenizer.wraps(item.messages):
                raise ValueError(
                    "the prompt has been through a chat template, so no turn can be added to it; "
                    "give it as plain text or messages"
                )
            self.format(item.messages, tools, item, item.template_args)
        return self.tokenizer.encode(self.format(item.prompt, tools, item, item.template_args))

    def format(
        self, prompt: Prompt, tools: Sequence[Any], item: Item, args: Mapping[str, Any]
    ) -> Formatted:
        """A prompt of the row's episode. Raises ValueError for what this model cannot take."""
        if item.is_raw and prompt == item.prompt and not tools:
            return self.tokenizer.raw(str(prompt))
        if tools and self.tokenizer.template and self.tokenizer.wraps(prompt):
            prompt = self._with_exchanges_shown(as_messages(prompt))
            if not self.support.lists_tools:
                prompt, tools = self._with_tools_in_words(prompt, tools, item), ()
        return self.tokenizer.format(prompt, tools, args)

    def parse(self, said: Said, end_mark: str) -> Parsed:
        """`end_mark` is the token that ended it. The content has no special tokens."""
        assert self._parser is not None
        # A token that ends nothing but calls is part of them.
        ordinary = self.support.after_answer, self.tokenizer.inner.eos_token or ""
        if self._find and not any(each.startswith(end_mark) for each in ordinary):
            said = said._replace(text=said.text + end_mark)
        parsed = self._parser(said)
        return parsed._replace(content=self._plain(parsed.content))

    def for_history(self, message: Message, written: str) -> Message:
        """What the template is given for a message with calls, of which the model wrote this."""
        # A template would take this for the end of the reasoning, and cut the text there.
        has_tag = "</think>" in json.dumps(message["tool_calls"])
        if not (self.support.needs_calls or (has_tag and self.support.writes_calls)):
            return {"role": "assistant", "content": written}
        # The template writes the calls again, and the user's parser has left them in the content.
        if self._find and (opening := self.support.call_opening) and opening in written:
            return message | {"content": self._plain(written.partition(opening)[0]).rstrip()}
        return message

    def _plain(self, text: str) -> str:
        for mark in self._special:
            text = text.replace(mark, "")
        return text

    def _with_tools_in_words(
        self, messages: list[Message], tools: Sequence[Any], item: Item
    ) -> list[Message]:
        """For a template that lists none. The user's own format is for the prompt to explain."""
        functions = [each.get("function", each) for each in tools]
        if self._find:
            opening = takewhile(lambda each: each["role"] != "assistant", messages)
            said = "\n".join(each["content"] for each in [*item.messages, *opening])
            if all(re.search(rf"\b{re.escape(each['name'])}\b", said) for each in functions):
                return messages
        text = "You have these tools:\n" + "\n".join(map(json.dumps, functions))
        text += _INSTRUCTIONS.get(
            "hermes" if self._format == "name_first" else f"{self._format}", ""
        )
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        if self.support.has_system:
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]

    def _with_exchanges_shown(self, messages: list[Message]) -> list[Message]:
        """Calls and results that the template would leave out become the words of a message."""
        support, shown = self.support, list[Message]()
        knows_results = support.shows_results and (support.lists_tools or support.writes_calls)
        unanswered: list[dict[str, Any]] = []
        is_in_words = False
        for message in messages:
            if message["role"] != "tool":
                unanswered, is_in_words = list(message.get("tool_calls", ())), False
                shown.append(self._calls_in_words(message) if unanswered else message)
                continue
            # A template may find a result by its call's id, or show its name.
            ids = [each.get("id") for each in unanswered]
            given = message.get("tool_call_id")
            call = unanswered.pop(ids.index(given) if given in ids else 0) if ids else None
            if call and (knows_results or support.needs_calls):
                named = {"name": call["function"]["name"]} | message
                shown.append(named | ({"tool_call_id": call["id"]} if "id" in call else {}))
            elif knows_results:
                shown.append(message)
            elif is_in_words:
                shown[-1]["content"] += "\n" + self._result_in_words(message)["content"]
            else:
                shown.append(self._result_in_words(message))
                is_in_words = True
        return shown

    def _calls_in_words(self, message: Message) -> Message:
        if self.support.writes_calls or (self.support.lists_tools and self._find):
            return message
        calls = [json.dumps(each["function"]) for each in message["tool_calls"]]
        marked = calls if self._format == "json" else [OPENING + e + CLOSING for e in calls]
        return {"role": message["role"], "content": message["content"] + "".join(marked)}

    def _result_in_words(self, message: Message) -> Message:
        text, is_tagged = message["content"], self._format in ("hermes", "name_first")
        content = f"<tool_response>{text}</tool_response>" if is_tagged else text
        return {"role": "user", "content": content}
