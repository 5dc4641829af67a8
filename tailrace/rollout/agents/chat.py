"""Showing tools, their calls and their results to a model through its chat template.

Templates differ in what they show, so each is probed, and what it leaves out is added as text.
"""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, NamedTuple

from tailrace.core import usercode
from tailrace.core.errors import InputError
from tailrace.core.recipe.agent import AgentConfig
from tailrace.core.records import Prompt
from tailrace.models.tokenizer import Formatted, Tokenizer
from tailrace.rollout.agents import calls
from tailrace.rollout.agents.calls import CLOSING, OPENING, RawAnswer
from tailrace.rollout.agents.episode import Message
from tailrace.rollout.agents.formats import choice, pieces
from tailrace.rollout.agents.formats.choice import Format
from tailrace.rollout.agents.formats.probe import CALL, QUESTION, RESULT, TemplateProbe, results
from tailrace.rollout.data.columns import Item
from tailrace.rollout.data.messages import as_messages

_TAGGED = ("hermes", "name_first")
"""The formats that put JSON within `<tool_call>`."""
_USE_TAGS = f'\nTo use one, write\n{OPENING}{{"name": ..., "arguments": {{...}}}}{CLOSING}'
_USE_JSON = '\nTo use one, answer with nothing but\n{"name": ..., "arguments": {...}}'
# In the Harmony format an answer is several messages, and each has a header in plain words.
_HEADER = re.compile(r"(?:\A(?=\s*(?:to=|<\|channel))|<\|start\|>).{0,200}?(?:<\|message\|>|\Z)")


class Reading(NamedTuple):
    """An answer in a turn with tools, split into its parts."""

    said: Message
    """The message for the agent, without its calls. It has no special tokens."""
    calls: list[dict[str, Any]]
    malformed: bool
    shown: Message | None = None
    """The message for the template, likewise. Only an answer with calls has one."""
    reasoning: str = ""
    """Reasoning that the template may strip from a history."""
    as_calls: bool = False
    """Whether the template is given the calls. Otherwise `shown` has them as they were written."""


class Chat:
    """Formats one model's prompts with their tools, and parses the tool calls in its answers."""

    def __init__(self, tokenizer: Tokenizer, config: AgentConfig, tools: Sequence[Any]) -> None:
        self.tokenizer, self._config, self._tools = tokenizer, config, tools
        self._special = sorted(tokenizer.special_tokens, key=len, reverse=True)
        given = config.tool_format or ""
        self._custom_parser = usercode.load("agent.tool_format", given) if ":" in given else None
        if tools:
            self.check_format(config.tools_key)

    @cached_property
    def probe(self) -> "TemplateProbe":
        return TemplateProbe(self.tokenizer)

    @cached_property
    def _own_format(self) -> Format | None:
        return choice.own_format(self.probe, self.tokenizer)

    @cached_property
    def _parser(self) -> Format | None:
        if self._custom_parser:
            return Format("custom", partial(calls.parse_custom, self._custom_parser))
        given = self._config.tool_format
        return choice.named(given, self.tokenizer) if given else self._own_format

    @property
    def _format(self) -> str | None:
        return self._parser.name if self._parser else None

    @cached_property
    def is_tagged(self) -> bool:
        """Whether a message is the answer's plain text up to `<tool_call>`, and so can stream."""
        marks = " ".join([OPENING, *self.probe.reasoning.values()])
        return self._format in _TAGGED and self._without_special(marks) == marks

    def check_format(self, key: str) -> None:
        """Raises InputError, naming the recipe's `key`, unless calls and results make the trip."""
        if self._obstacle:
            raise InputError(f"{key}: {self._obstacle}")

    @cached_property
    def _obstacle(self) -> str | None:
        if not self.tokenizer.template:
            return "tools need a model with a chat template"
        if self._parser is None:
            return (
                "this model's chat template has tool calls in a form that Tailrace cannot read "
                "back; set agent.tool_format to a file.py:function that finds them"
            )
        asking = self.probe.calling(CALL)
        if not self.probe.writes_calls:
            asking = {"role": "assistant", "content": "A call."}
        history = [QUESTION, asking, *results(self.probe.calling(CALL)["tool_calls"])]
        try:
            if RESULT in self.tokenizer.render(
                self._with_exchanges_shown(history), self.probe.tools
            ):
                return None
            problem = "it leaves the result out"
        except ValueError as error:
            problem = str(error)
        return f"this model's chat template cannot show a tool's result: {problem}"

    def end_of_calls(self, end_marks: Sequence[str]) -> str | None:
        """The token with which the template ends a turn of calls, if it has one before results.

        That is one of the model's `end_marks`, or else a token that only the template knows of.
        """
        after = self.probe.after_call
        if found := [each for each in end_marks if each in after]:
            return min(found, key=after.index)
        if self._config.tool_format or not self._within_calls:
            return None
        found = [each for each in self._special if each in after and each not in self._within_calls]
        return min(found, key=after.index, default=None)

    @cached_property
    def _within_calls(self) -> str:
        """The text of a turn up to its last call's arguments."""
        return (self.probe.write(CALL, CALL) or self.probe.write(CALL)).rpartition(pieces.VALUE)[0]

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

    def read(self, answer: RawAnswer, plain: str) -> Reading:
        """Finds the calls in an answer, whose text without special tokens is `plain`."""
        assert self._parser is not None
        probe, given = self.probe, answer
        # An end token that is used only after calls is part of their format.
        ordinary = probe.after_answer, self.tokenizer.inner.eos_token or ""
        is_call_end = not any(each.startswith(answer.end) for each in ordinary)
        if self._custom_parser and is_call_end:
            given = answer._replace(text=answer.text + answer.end)
        content, found, malformed = self._parser.parse(given)
        is_own = not self._config.tool_format
        if not found:
            malformed |= is_own and is_call_end and self._ends_only_calls(answer.end)
            return Reading(self._said(answer, plain), [], malformed)
        if len(found) > 1 and probe.needs_calls and not probe.writes_several:
            found, malformed = found[:1], True
        said = self._said(answer._replace(text=content), self._without_special(content))
        if not is_own and self._own_format:
            own = self._own_format.parse(answer)
            if is_own := [calls.as_call(each) for each in own.calls] == found:
                content, found = own.content, own.calls
        fits = probe.writes_calls and (len(found) == 1 or probe.writes_several)
        # As text, a template would take this for the end of the reasoning, and cut it there.
        if not (probe.needs_calls or (fits and (is_own or "</think>" in json.dumps(found)))):
            return Reading(said, found, malformed, {"content": answer.text})
        # The template writes the calls again, and the user's parser has left them in the content.
        if self._custom_parser and not is_own and probe.call_opening:
            content = content.partition(probe.call_opening)[0].rstrip()
        shown, reasoning = self._shown(answer._replace(text=content))
        return Reading(said, found, malformed, shown, reasoning, as_calls=True)

    def _ends_only_calls(self, token: str) -> bool:
        probe = self.probe
        return probe.writes_calls and token in probe.after_call and token not in probe.ordinary

    def _said(self, answer: RawAnswer, plain: str) -> Message:
        """Reasoning stays in the content, unless its marks are special tokens and so are lost."""
        reasoning, closing, rest = _split(answer)
        if self._without_special(closing) != closing:
            return {"content": self._text_of(rest), "reasoning_content": reasoning}
        return {"content": self._text_of(answer.text) if self._has_headers else plain}

    def _shown(self, answer: RawAnswer) -> tuple[Message, str]:
        """The text beside calls as the template takes it, and the reasoning that it may strip."""
        probe, key = self.probe, self.probe.reasoning_key
        reasoning, closing, rest = _split(answer)
        text = self._text_of(rest) if probe.takes_text else ""
        if key and reasoning and probe.takes_both:
            return {"content": text, key: reasoning}, reasoning
        if key and reasoning:
            return {"content": "", key: f"{reasoning}\n\n{text}".strip()}, reasoning
        if not (reasoning and probe.takes_text):
            return {"content": text}, ""
        marked = (answer.opened or "") + answer.text.removesuffix(rest) + text
        return {"content": marked}, reasoning * (closing in self.tokenizer.template)

    @cached_property
    def _has_headers(self) -> bool:
        return "<|message|>" in self.probe.ordinary

    def _text_of(self, raw: str) -> str:
        return self._without_special(_HEADER.sub("", raw) if self._has_headers else raw)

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
        text += self._usage
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        if self.probe.has_system:
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]

    @cached_property
    def _usage(self) -> str:
        """Tells the model how to write a call."""
        if self._format not in ("derived", "declared"):
            return _USE_TAGS if self._format in _TAGGED else _USE_JSON * (self._format == "json")
        sample = self.probe.write(pieces.call("NAME", KEY="VALUE"))
        ends = [each for each in self._special if each in self.probe.ordinary]
        at = sample.rfind("VALUE")
        end = min((sample.index(each, at) for each in ends if each in sample[at:]), default=None)
        return f"\nTo use one, write\n{sample[:end].strip()}"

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
            elif knows_results and not probe.needs_calls:
                shown.append(message)
            elif shown and shown[-1]["role"] == "tool":  # Such a template has one for each call.
                shown[-1] = shown[-1] | {"content": f"{shown[-1]['content']}\n{message['content']}"}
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


def _split(answer: RawAnswer) -> tuple[str, str, str]:
    """The words of the reasoning with which an answer starts, its closing mark, and the rest."""
    text, start = answer.text, calls.answer_start(answer)
    if start == 0:
        return "", "", text
    marks = answer.reasoning
    opening = answer.opened or next(each for each in marks if text.lstrip().startswith(each))
    words = text[:start].strip().removeprefix(opening).removesuffix(marks[opening])
    return words.strip(), marks[opening], "" if start is None else text[start:]
