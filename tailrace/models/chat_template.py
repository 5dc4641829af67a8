"""Applying a model's chat template, checking what it leaves out, and recognising formatted text.

A template is a program that may silently leave out what it does not know. So it is probed: it
renders stand-in words in place of the messages, and the result shows which of them arrived.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count, pairwise
from os.path import commonprefix
from typing import Any

import jinja2

from tailrace.core.errors import InputError, describe, shorten

Message = dict[str, Any]

_MARKUP = re.compile(r"<[^\s<>]+>|\[/?[A-Za-z_]*[A-Z]{3}\]|#{2,} \w+:")
_ANSWER = (
    r"(?:<\|im_start\|>|<\|start_header_id\|>|<\|start\|>|<start_of_turn>|<\|turn>)"
    r"(?:assistant|model)|\[/INST\]|<[|\uff5c][Aa]ssistant[|\uff5c]>"
)
# The widely used formats: text that starts with a mark and has an answer's, or ends with that.
_ANY_FORMAT = re.compile(
    rf"\A\s*(?:<[|\uff5c]|<s>|<bos>|<start_of_turn>|\[INST\]|\[gMASK\])(?s:.*?)(?:{_ANSWER})"
    rf"|\S\s*(?:{_ANSWER})(?:<\|end_header_id\|>|<\|im_sep\|>)?\s*(?:<think>\s*)?\Z"
)
# DeepSeek-R1-Zero's prompt for base models, which datasets such as TinyZero's store filled in.
_ZERO = re.compile(
    r"\s*A conversation between (?:a )?User and (?:an )?Assistant(?>.*?User:).*?Assistant:", re.S
)
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_FALLBACK_ROLES = {"developer": "system", "ipython": "tool", "environment": "tool"}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_BOOKKEEPING = re.compile(r"role|type|tool_calls|timestamp|cache_control|(\w+_)?ids?")
_STAND_IN = re.compile(r"standin\d+x")


class ChatTemplate:
    """Renders messages with a model's template, and checks that nothing of them is lost."""

    def __init__(self, tokenizer: Any, args: Mapping[str, Any]) -> None:
        """`tokenizer` is one of `transformers`, and `args` are the recipe's keywords."""
        self._tokenizer, self._args = tokenizer, args
        source = tokenizer.chat_template or ""
        self.source: str = "\n".join(source.values()) if isinstance(source, dict) else source
        self._quoted = set(re.findall(r"""(?<=['"])\w+(?=['"])""", self.source))
        self._shown: set[Any] = set()
        """The shapes of histories, and the keys of messages, that are known to arrive."""

    @cached_property
    def keywords(self) -> frozenset[str]:
        """The names that can have an effect as keywords."""
        names = {"chat_template", "continue_final_message"}  # transformers itself reads these.
        with suppress(jinja2.TemplateError):  # Rendering reports it.
            tokens = jinja2.Environment().lex(self._args.get("chat_template") or self.source)
            for (_, _, before), (_, kind, name) in pairwise(tokens):
                if kind == "name" and before != ".":
                    names.add(name)
        return frozenset(names)

    def with_args(self, args: Mapping[str, Any]) -> str:
        """The source that is rendered with a row's `args`, and after it all keywords' values."""
        given = {**self._args, **args}
        source = given.pop("chat_template", "")
        return f"{self.source}{source}{{{{ {list(given.values())} }}}}"

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] = (),
        args: Mapping[str, Any] | None = None,
    ) -> str:
        """Renders messages, leaving a final assistant message open. May raise ValueError."""
        if not self.source:
            raise ValueError(
                "the prompt is a list of messages, but the model has no chat template; give text, "
                "and with data.chat=false a system prompt is put before it"
            )
        is_open = messages[-1]["role"] == "assistant"
        ending = {"continue_final_message": is_open, "add_generation_prompt": not is_open}
        options = {"tools": list(tools) or None, **ending, **self._args, **(args or {})}
        known = list(map(self._with_known_role, messages))
        try:
            return str(self._tokenizer.apply_chat_template(known, tokenize=False, **options))
        except Exception as error:  # A template is a program, and may raise anything.
            problem = describe(error)
            if isinstance(error, jinja2.TemplateSyntaxError):
                raise InputError(
                    f"line {error.lineno} of the chat template is not valid Jinja: "
                    f"{error.message}; correct it with model.chat_template"
                ) from None
        # Some templates join a call's arguments to other text.
        if any("tool_calls" in each for each in known):
            with suppress(Exception):
                known = list(map(_with_arguments_as_text, known))
                return str(self._tokenizer.apply_chat_template(known, tokenize=False, **options))
        raise ValueError(f"the chat template refuses the prompt: {problem}")

    def check_complete(
        self, messages: Sequence[Message], tools: Sequence[Any], args: Mapping[str, Any]
    ) -> None:
        """Raises ValueError if a message, a call, a tool or a keyword would have no effect.

        The template is probed once for each shape of history, not at each turn.
        """
        for name in args.keys() - self.keywords:
            raise ValueError(
                f"the chat template does not read {name!r} of the row's chat_template_kwargs; "
                'remove it, or set data.ignore_columns=["chat_template_kwargs"]'
            )
        kinds = [
            (each["role"], bool(each.get("content")), min(len(each.get("tool_calls") or ()), 2))
            for each in messages
        ]
        switches = frozenset((name, bool(value)) for name, value in args.items())
        steps = frozenset(pairwise([None, *kinds, None]))
        shape = steps, len(messages).bit_length(), min(len(tools), 2), switches
        if shape not in self._shown:
            if lost := self._lost(messages, tools, args):
                raise ValueError(f"the model's chat template leaves out {lost}")
            self._shown.add(shape)

    def check_uncut(
        self, text: str, messages: Sequence[Message], tools: Sequence[Any], args: Mapping[str, Any]
    ) -> None:
        """Raises ValueError if `text` lacks the start or the end of an opening or last message.

        A template may escape a message or take a switch out of it, so a mere difference is no loss.
        """
        for number in {0, min(1, len(messages) - 1), len(messages) - 1}:
            message = messages[number]
            if message["role"] in ("system", "user") and message["content"].strip() not in text:
                framed = message | {"content": f"standin0x {message['content']} standin1x"}
                probe = [*messages[:number], framed, *messages[number + 1 :]]
                if len(set(_STAND_IN.findall(self.render(probe, tools, args)))) < 2:
                    raise ValueError(
                        f"the model's chat template leaves out part of message {number}; reword "
                        "it, or give the whole prompt as text with data.chat=false"
                    )

    def check_keys(self, messages: Sequence[Message]) -> None:
        """Raises ValueError if a message has a key that the template does not show.

        Reasoning before the last message is exempt, since templates strip it on purpose.
        """
        for number, message in enumerate(messages):
            role, is_last = message["role"], number == len(messages) - 1
            for key, value in message.items():
                if (
                    (role, key, is_last) in self._shown
                    or not (value and isinstance(value, str | list | dict))
                    or _BOOKKEEPING.fullmatch(key)
                    or (key == "content" and "tool_calls" not in message)
                    or (key == "name" and role != "user" and role != "assistant")
                    or (key in _REASONING and not is_last)
                ):
                    continue
                if not self._has_effect(messages[: number + 2], number, key):
                    remedy = "put it into the content, or name it in data.ignore_columns"
                    if key == "content":
                        remedy = "it shows only its tool calls, so empty it"
                    lost = f"the {key!r} of message {number}"
                    raise ValueError(f"the model's chat template leaves out {lost}; {remedy}")
                self._shown.add((role, key, is_last))

    def _has_effect(self, messages: Sequence[Message], number: int, key: str) -> bool:
        without = {name: value for name, value in messages[number].items() if name != key}
        others = [*messages[:number], {"content": ""} | without, *messages[number + 1 :]]
        with suppress(ValueError):
            return self.render(messages) != self.render(others)
        return True

    def _with_known_role(self, message: Message) -> Message:
        role = message["role"]
        if role in _FALLBACK_ROLES and role not in self._quoted:
            return message | {"role": _FALLBACK_ROLES[role]}
        return message

    def _lost(
        self, messages: Sequence[Message], tools: Sequence[Any], args: Mapping[str, Any]
    ) -> str | None:
        """Describes the first thing that the template leaves out, with a remedy."""
        meanings: dict[str, str] = {}
        numbers = count()

        def stand_in(meaning: str) -> str:
            meanings[word := f"standin{next(numbers)}x"] = meaning
            return word

        def renamed(entry: Any, meaning: str) -> Any:
            """Replaces the name of a call or a tool with a stand-in."""
            if isinstance(entry, dict) and isinstance(entry.get("function"), dict):
                return entry | {"function": renamed(entry["function"], meaning)}
            return entry | {"name": stand_in(meaning)} if isinstance(entry, dict) else entry

        probe: list[Message] = []
        other_model = "use a model whose template has them"
        for number, message in enumerate(map(self._with_known_role, messages)):
            if calls := message.get("tool_calls"):
                lost = f"the tool calls of message {number}; write them as text, or {other_model}"
                probe.append(message | {"tool_calls": [renamed(each, lost) for each in calls]})
            elif message.get("content"):
                probe.append(message | {"content": stand_in(_lost_message(number, message))})
            else:
                probe.append(message)
        lost = f"the tools; describe them in the prompt, or {other_model}"
        try:
            text = self.render(probe, [renamed(each, lost) for each in tools], args)
        except ValueError:
            return None  # It refuses only the stand-ins, since it took the real messages.
        arrived = set(_STAND_IN.findall(text))
        # Kimi's template writes only a call's id, which holds its name.
        for real, probed in zip(messages, probe, strict=True):
            for call, other in zip(
                *(m.get("tool_calls") or () for m in (real, probed)), strict=True
            ):
                if f".{call['function']['name']}:" in (id := str(call.get("id"))) and id in text:
                    arrived.add(other["function"]["name"])
        for word in (each for each in meanings if each not in arrived):
            return meanings[word]
        # An `else` of the template would give an unknown role the marks of another.
        for role in {each["role"] for each in probe}.difference(_USUAL_ROLES, self._quoted):
            if role.lower() not in text.lower():
                return f"the role {shorten(role, 40)!r}; use one of {', '.join(_USUAL_ROLES)}"
        return None


def _lost_message(number: int, message: Message) -> str:
    remedy = {
        "system": "put its text into a user's message",
        "tool": "it must follow its call, in a model whose template has tool results",
    }.get(message["role"], "give it a role that the template shows there, such as user")
    return f"message {number}, whose role is {shorten(message['role'], 40)!r}; {remedy}"


def _with_arguments_as_text(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        given = call["function"]["arguments"]
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls}


class TurnMarks:
    """Recognises formatted text by the marks with which a template opens and ends turns."""

    def __init__(self, render: Callable[[Sequence[Message]], str], tokens: Collection[str]) -> None:
        """`tokens` are those that were added to the vocabulary."""

        def between(*roles: str) -> list[str]:
            """What the template writes around the messages."""
            with suppress(ValueError):
                text = render([{"role": role, "content": "standinx"} for role in roles])
                if len(pieces := text.split("standinx")) == len(roles) + 1:
                    return pieces
            return [""] * (len(roles) + 1)

        head, tail = between("user")
        shared = commonprefix([tail, between("user", "assistant", "user")[1]])  # noqa: RUF071
        handover = re.sub(r"<[^<>]*\Z", "", shared).strip() or tail.strip()
        self._handover = re.compile(_spaced(handover))
        self._ending = re.compile(rf"(?:{_spaced(handover)}|{_spaced(tail)})\s*\Z")
        self._tokens = tuple(each for each in tokens if each.strip() and each in head)
        marks = _MARKUP.findall(head + "".join(between("system", "user")[:2]))
        self._openers = (*dict.fromkeys(marks), *self._tokens)
        self._is_marked = bool(_MARKUP.search(handover)) or any(
            each.strip() and each in handover for each in tokens
        )
        self._start = (head if self._is_marked else _MARKUP.sub("", head)).strip()
        """What comes before a first question: in a template of plain words, such as "User:"."""

    def is_whole(self, text: str) -> bool:
        """Whether the text is a complete formatted prompt, which the model should read as it is."""
        if _ZERO.match(text):
            return True
        if not self._handover.search(text):
            return False
        text, ends = text.lstrip(), bool(self._ending.search(text))
        if text.startswith(self._openers):
            return True
        starts = bool(self._start) and text.startswith(self._start)
        if self._is_marked:
            return starts or (ends and any(each in text for each in self._openers))
        return starts and ends

    def are_in(self, text: str) -> bool:
        """Whether the text is formatted at least in part, by this template or another."""
        if self.is_whole(text) or text.lstrip().startswith(self._tokens):
            return True
        if self._handover.search(text):
            if self._is_marked and any(each in text for each in self._openers):
                return True
            if self._start.endswith(":") and text.lstrip().startswith(self._start):
                return True
        return ("<" in text or "[" in text) and bool(_ANY_FORMAT.search(text))


def _spaced(text: str) -> str:
    """A pattern for the text with any white space between its words and marks."""
    return r"\s*".join(map(re.escape, re.findall(r"<[^\s<>]+>|[^\s<]+|<", text))) or "(?!)"
