"""Showing tools, their calls and their results to a model through its chat template.

Templates differ in what they show, so each is probed, and what it leaves out is added as text.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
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
from tailrace.rollout.agents import calls
from tailrace.rollout.agents.calls import CLOSING, OPENING, ParsedAnswer, RawAnswer
from tailrace.rollout.agents.episode import Message
from tailrace.rollout.data.columns import Item
from tailrace.rollout.data.messages import as_messages

_TAGGED = ("hermes", "name_first")
"""The formats that put a call within `<tool_call>`."""
_USE_TAGS = f'\nTo use one, write\n{OPENING}{{"name": ..., "arguments": {{...}}}}{CLOSING}'
_USE_JSON = '\nTo use one, answer with nothing but\n{"name": ..., "arguments": {...}}'

# The made-up exchange with which a template is probed.
_NAME, _VALUE, _CONTENT, _RESULT = "probe_tool", "probe value", "probe answer", "probe result"
_QUESTION = {"role": "user", "content": "probe question"}
_ANSWER = {"role": "assistant", "content": _CONTENT}
_CALL = {"name": _NAME, "arguments": {"text": _VALUE}}
_TEXT = {"text": {"type": "string", "description": "A text."}}
_PARAMETERS = {"type": "object", "properties": _TEXT, "required": ["text"]}
_TOOL = {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS}

# Sample calls in a template's instructions to the model.
_EXAMPLE = re.compile(rf"{OPENING}((?:(?!{OPENING}).)*?){CLOSING}", re.DOTALL)
_NO_EXAMPLE = re.compile(r"[\s.\u2026]*|\s*(and|tags?)\b.*", re.DOTALL)
_OBJECT = re.compile(
    r"""\s*\{(?=.*['"]name['"])(?=.*['"](arguments|parameters)['"]).*\}\s*""", re.S
)
_BARE_OBJECT = re.compile(rf'\w[:.]?\s+\{{"name": (?!"{_NAME})[^\n]*?"parameters": ')


class Chat:
    """Formats one model's prompts with their tools, and parses the tool calls in its answers."""

    def __init__(self, tokenizer: Tokenizer, config: AgentConfig, tools: Sequence[Any]) -> None:
        self.tokenizer, self._config, self._tools = tokenizer, config, tools
        self._special = sorted(tokenizer.special_tokens, key=len, reverse=True)
        given = config.tool_format or ""
        self._custom_parser = usercode.load("agent.tool_format", given) if ":" in given else None
        if tools:
            self.check_format("agent.tools")

    @cached_property
    def probe(self) -> "TemplateProbe":
        return TemplateProbe(self.tokenizer)

    @cached_property
    def _format(self) -> str | None:
        return self._config.tool_format or self.probe.format

    @cached_property
    def _parser(self) -> Callable[[RawAnswer], ParsedAnswer] | None:
        if self._custom_parser:
            return partial(calls.parse_custom, self._custom_parser)
        if self._format in _TAGGED:
            return partial(calls.parse_tagged, name_first=self._format == "name_first")
        return partial(calls.parse_json, special=self._special) if self._format == "json" else None

    @property
    def is_tagged(self) -> bool:
        """Whether a call can be recognised by its tag, even in text without special tokens."""
        return self._format in _TAGGED and OPENING not in self._special

    def check_format(self, key: str) -> None:
        """Raises InputError, naming the recipe's `key`, if this model's calls cannot be parsed."""
        if not self.tokenizer.template:
            raise InputError(f"{key}: tools need a model with a chat template")
        if self._parser is None:
            raise InputError(
                f"{key}: this model's chat template has tool calls in a form that no built-in "
                "parser reads; set agent.tool_format to a file.py:function that finds them"
            )

    def tools_of(self, item: Item) -> list[dict[str, Any]]:
        """The schemas of the row's tools and the recipe's. An agent may offer others instead."""
        return item.tools_with(self._tools, must_run=not self._config.fn)

    def encode(self, item: Item) -> list[int]:
        """The ids of a row's prompt, as the first turn will have them."""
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
        """Renders a prompt of the row's episode. Raises ValueError if the model cannot take it."""
        if item.is_raw and prompt == item.prompt and not tools:
            return self.tokenizer.raw(str(prompt))
        if tools and self.tokenizer.template and self.tokenizer.wraps(prompt):
            prompt = self._with_exchanges_shown(as_messages(prompt))
            if not self.probe.lists_tools:
                prompt, tools = self._with_tools_in_words(prompt, tools, item), ()
        return self.tokenizer.format(prompt, tools, args)

    def parse(self, answer: RawAnswer, end_mark: str) -> ParsedAnswer:
        """Splits an answer, ended by `end_mark`, into calls and text without special tokens."""
        assert self._parser is not None
        # An end token that is used only after calls is part of their format.
        ordinary = self.probe.after_answer, self.tokenizer.inner.eos_token or ""
        if self._custom_parser and not any(each.startswith(end_mark) for each in ordinary):
            answer = answer._replace(text=answer.text + end_mark)
        parsed = self._parser(answer)
        return parsed._replace(content=self._without_special(parsed.content))

    def for_history(self, message: Message, written: str) -> Message:
        """The form in which the template gets a message with calls. The model wrote `written`."""
        # A template would take this for the end of the reasoning, and cut the text there.
        has_tag = "</think>" in json.dumps(message["tool_calls"])
        if not (self.probe.needs_calls or (has_tag and self.probe.writes_calls)):
            return {"role": "assistant", "content": written}
        # The template writes the calls again, and the user's parser has left them in the content.
        if self._custom_parser and (opening := self.probe.call_opening) and opening in written:
            content = self._without_special(written.partition(opening)[0]).rstrip()
            return message | {"content": content}
        return message

    def _without_special(self, text: str) -> str:
        for mark in self._special:
            text = text.replace(mark, "")
        return text

    def _with_tools_in_words(
        self, messages: list[Message], tools: Sequence[Any], item: Item
    ) -> list[Message]:
        """Lists the tools in the first message. A custom format is for the prompt to explain."""
        functions = [each.get("function", each) for each in tools]
        if self._custom_parser:
            opening = takewhile(lambda each: each["role"] != "assistant", messages)
            text = "\n".join(each["content"] for each in [*item.messages, *opening])
            if all(re.search(rf"\b{re.escape(each['name'])}\b", text) for each in functions):
                return messages
        text = "You have these tools:\n" + "\n".join(map(json.dumps, functions))
        text += _USE_TAGS if self._format in _TAGGED else _USE_JSON * (self._format == "json")
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        if self.probe.has_system:
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]

    def _with_exchanges_shown(self, messages: list[Message]) -> list[Message]:
        """Turns the calls and results that the template would leave out into message text."""
        probe, shown = self.probe, list[Message]()
        knows_results = probe.shows_results and (probe.lists_tools or probe.writes_calls)
        wrapping = "<tool_response>{}</tool_response>" if self._format in _TAGGED else "{}"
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
            if call and (knows_results or probe.needs_calls):
                named = {"name": call["function"]["name"]} | message
                shown.append(named | ({"tool_call_id": call["id"]} if "id" in call else {}))
            elif knows_results:
                shown.append(message)
            elif is_in_words:
                shown[-1]["content"] += "\n" + wrapping.format(message["content"])
            else:
                shown.append({"role": "user", "content": wrapping.format(message["content"])})
                is_in_words = True
        return shown

    def _calls_in_words(self, message: Message) -> Message:
        if self.probe.writes_calls or (self.probe.lists_tools and self._custom_parser):
            return message
        texts = [json.dumps(each["function"]) for each in message["tool_calls"]]
        marked = texts if self._format == "json" else [OPENING + e + CLOSING for e in texts]
        return {"role": message["role"], "content": message["content"] + "".join(marked)}


class TemplateProbe:
    """Finds out what a chat template does with tools, by having it render a made-up exchange."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tools = [{"type": "function", "function": _TOOL}]
        self.lists_tools = _NAME in self._render()
        if not self.lists_tools:
            self._tools = []
        self._prompt = self._render()
        called, spoken = self._exchange(_calling(_CALL)), self._exchange(_ANSWER)
        unlisted = self._exchange(_calling(_CALL | {"name": "other_tool"}))
        self.writes_calls = _VALUE in called or "other_tool" in unlisted
        self.shows_results = _RESULT in spoken and _CONTENT in spoken
        """Whether it shows a result even after a message whose call is plain text."""
        after = _without_spaces(spoken.partition(_CONTENT)[2])
        is_alike = self.shows_results and _without_spaces(called).endswith(after)
        # A call in plain text cannot supply the tool's name, if the template shows it.
        is_alike = is_alike and _NAME not in after
        self.needs_calls = self.writes_calls and _RESULT in called and not is_alike
        """Whether it shows a result properly only after a message with `tool_calls`."""
        self.has_system = _CONTENT in self._render(first={"role": "system", "content": _CONTENT})
        self.after_answer = self._render(_ANSWER, _QUESTION).partition(_CONTENT)[2].lstrip()
        turns = [self._turn(text) for text in (called, unlisted)]
        self.call_opening = commonprefix(turns).split("</think>")[-1].strip()  # noqa: RUF071
        self.format = self._format(turns[0])
        """The name of the built-in parser that reads this model's calls, if there is one."""

    def as_written(self, message: Message, end_marks: Sequence[str]) -> str | None:
        """The text that the template renders for a message with calls, up to its end token."""
        text = self._exchange(message)
        if not text.startswith(self._prompt):
            return None
        turn = text[len(self._prompt) :].partition(_RESULT)[0]
        end = max((turn.rfind(mark) for mark in end_marks), default=-1)
        return turn[:end] if end >= 0 else None

    def _format(self, turn: str) -> str | None:
        """Recognises the format by the calls that the template writes, or else asks for."""
        examples = [e for e in _EXAMPLE.findall(self._prompt) if not _NO_EXAMPLE.fullmatch(e)]
        if not all(map(_OBJECT.fullmatch, examples)):
            return None
        if self.writes_calls:
            return self._format_written(turn)
        if not self.lists_tools:
            return "hermes"  # `Chat` asks for this format in the system prompt.
        if OPENING in self._prompt:
            return "hermes" if examples or "json" in self._prompt.lower() else None
        return "json" if _BARE_OBJECT.search(self._prompt) else None

    def _format_written(self, turn: str) -> str | None:
        # A template may write several calls differently from one, or refuse them.
        twice = self._turn(self._exchange(_calling(_CALL, _CALL)))
        for name in _TAGGED:
            parse = partial(calls.parse_tagged, name_first=name == "name_first")
            one, two = parse(RawAnswer(turn)), parse(RawAnswer(twice))
            if one.calls == [_CALL] and (_CALL in two.calls or not twice):
                return name
        with suppress(ValueError):
            start = calls.answer_start(RawAnswer(turn)) or 0
            bare = turn[start:].lstrip().removeprefix("<|python_tag|>")
            if calls.as_call(json.JSONDecoder().raw_decode(bare)[0]) == _CALL:
                return "json"
        return None

    def _turn(self, text: str) -> str:
        """The part of a rendered exchange that follows the prompt."""
        shared = commonprefix([self._prompt, text])  # noqa: RUF071
        return text[len(re.sub(r"<[^<>\s]*\Z", "", shared)) :]

    def _exchange(self, message: Message) -> str:
        """Renders the question, this answer to it, and a result for each call."""
        result = {"role": "tool", "name": _NAME, "content": _RESULT}
        made = message.get("tool_calls") or _calling(_CALL)["tool_calls"]
        return self._render(message, *(result | {"tool_call_id": each["id"]} for each in made))

    def _render(self, *messages: Message, first: Message | None = None) -> str:
        """Renders the question and these messages. Empty if the template refuses them."""
        with suppress(ValueError):
            history = [*filter(None, [first]), _QUESTION, *messages]
            return self._tokenizer.render(history, self._tools)
        return ""


def _calling(*made: dict[str, Any]) -> Message:
    listed = [{"id": f"call{n:05}", "type": "function", "function": c} for n, c in enumerate(made)]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def _without_spaces(text: str) -> str:
    return "".join(text.split())
