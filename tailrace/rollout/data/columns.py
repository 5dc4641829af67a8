"""Reads a row's columns as an item: its prompt, images, tools, answer and source."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tailrace.core.errors import counted, shorten
from tailrace.core.recipe.agent import AgentConfig
from tailrace.core.recipe.config import Source
from tailrace.core.records import IMAGE_MARK, Prompt, image_mark
from tailrace.rollout.data import names
from tailrace.rollout.data.formats import plain_number
from tailrace.rollout.data.images import RowOrigin, content_of
from tailrace.rollout.data.messages import (
    IMAGE_TAG,
    as_messages,
    ends_with_answer,
    for_rewards,
    image_column,
    media_column,
    parsed,
    read_prompt,
    read_tools,
    text_of,
    with_texts,
)
from tailrace.rollout.data.names import Row, find_answer, folded, required_column

_SYSTEM = ("system", "system_prompt", "system_message")
_CHOICES = ("choices", "options")
_CONTEXTS = ("instruction", "input", "context", "passage", "article")


@dataclass(frozen=True, slots=True)
class Item:
    """A row, with the prompt, the expected answer and the data source that were read from it."""

    row: Row
    prompt: Prompt
    answer: Any
    source: str | None
    is_raw: bool = False
    """The prompt is text that goes to the model as it is, without the chat template."""
    tools: tuple[dict[str, Any], ...] = ()
    """The schemas that the row itself shows to the model."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """The row's keywords for the chat template."""
    unused: frozenset[str] = frozenset()
    """The settings, and the names in `ignore_columns`, that made no difference to this row."""
    images: tuple[Any, ...] = ()
    """As the row gives them, unread. The prompt's marks have their indices, until it is stored."""
    places_images: bool = True
    """False if the row does not say where its images go, so that they were put before its text."""
    origin: RowOrigin | None = None

    @property
    def messages(self) -> list[dict[str, Any]]:
        return as_messages(self.prompt)

    @property
    def question(self) -> str:
        """The text of the prompt's last message, for showing to a person."""
        return IMAGE_MARK.sub("[image]", str(self.messages[-1].get("content")))

    def tools_with(self, offered: Sequence[Any], must_run: bool) -> list[dict[str, Any]]:
        """The row's tool schemas, followed by those of `agent.tools` (`offered`) that it lacks.

        With `must_run`, raises ValueError if tools are offered and one of the row's is not.
        """
        others = {each["function"]["name"]: each for each in offered}
        in_row = [each["function"]["name"] for each in self.tools]
        if must_run and others and (unknown := [name for name in in_row if name not in others]):
            raise ValueError(
                f"the row's tools have {shorten(unknown[0], 60)!r}, which agent.tools lacks; "
                'add it there, or set data.ignore_columns=["tools"]'
            )
        return [*self.tools, *(others[name] for name in others if name not in in_row)]


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """Options for reading a row that follow from the whole recipe and from the file's format."""

    chat: bool | None = None
    """Whether text is sent as a user's message. If None it is, except in the column `prompt`."""
    has_agent: bool = False
    agent: AgentConfig | None = None
    """Its settings, for the rows that it brings."""
    has_custom_reward: bool = False
    """A reward is the user's function, which may read any column."""
    wants_numbers: bool = False
    """An answer is a spreadsheet's cell, and a built-in reward compares it as a number."""
    is_padded: bool = False
    """The format fills in nulls for the keys that a value lacks."""
    origin: RowOrigin | None = None
    """Where the images of the file's rows may come from."""


def read_item(row: Any, source: Source, reading: ReadOptions) -> Item:
    """Reads a stored row. Raises ValueError, with a message for the user, if it is unusable."""
    if not isinstance(row, dict):
        raise ValueError(f"a JSON {type(row).__name__} is not a row; write one object a line")
    names.add_lower_case_columns(row)
    return _RowReader(row, source, reading).item()


_HERE = Path()


class _RowReader:
    """Builds the item of one row, and refuses the row if the model would miss a part of it."""

    def __init__(self, row: Row, source: Source, reading: ReadOptions) -> None:
        self._row, self._source, self._reading = row, source, reading
        self._columns = names.by_folded_name(row)
        self._folder = reading.origin.folder if reading.origin else _HERE
        self._fields = set(map(folded, names.fields_of(source.prompt_template)))
        self._ignored = set(map(folded, source.ignore_columns or ()))
        self._column = self._prompt_column()
        taken = self._ignored | self._fields | {folded(source.answer_column or "")}
        taken |= {folded(self._column or ""), folded(source.source_column or "")}
        self._others = {k: v for k, v in self._columns.items() if k not in taken and v is not None}
        """The columns that are neither ignored nor used yet, and so may be meant for the model."""
        self._unused = self._ignored - self._columns.keys()
        self._last_message: str | None = None
        self._images: list[Any] = []
        self._places_images = True

    def item(self) -> Item:
        row, source, reading = self._row, self._source, self._reading
        prompt = self._with_system(bare := self._with_images(self._prompt()))
        text = text_of(prompt)
        self._check_other_columns(text)
        tools, args = self._tools(text), self._template_args()
        is_standard = isinstance(prompt, str) and folded(self._column or "") == "prompt"
        wants_chat = bool(source.prompt_template or tools or args or self._images)
        is_raw = is_standard and reading.chat is None and not wants_chat
        row.setdefault("prompt", for_rewards(prompt if source.system_prompt else bare))
        answer = find_answer(row, self._columns, source.answer_column, self._last_message)
        if reading.wants_numbers and isinstance(answer, str):
            answer = plain_number(answer)
        origin = row.get("data_source")
        if source.source_column:
            origin = required_column(row, source.source_column, "source_column")
        origin = source.name if origin is None else shorten(str(origin), 100)
        return Item(
            row,
            prompt,
            answer,
            origin,
            is_raw,
            tools,
            args,
            frozenset(self._unused),
            tuple(self._images),
            self._places_images,
            reading.origin,
        )

    def _prompt_column(self) -> str | None:
        if self._source.prompt_column:
            return self._source.prompt_column
        needs_one = not self._source.prompt_template or "prompt" in self._fields
        known = names.PROMPTS if needs_one else names.USUAL_PROMPTS
        present = [name for name in known if name in self._columns and name not in self._ignored]
        if not present and not self._source.prompt_template:
            has = names.column_list(self._row)
            raise ValueError(f'no "prompt" column; it has {has}; set data.prompt_column')
        filled = [name for name in present if self._columns[name] is not None]
        # If the row also has a question, a finished conversation is its solution, not the prompt.
        question = next((name for name in filled if name in names.QUESTIONS), None)
        if question and filled[0] != "prompt" and ends_with_answer(self._columns[filled[0]]):
            return question
        return next(iter(filled or present), None)

    def _prompt(self) -> Prompt:
        column, source, template = self._column, self._source, self._source.prompt_template
        stored = self._columns.get(column or "")
        if source.prompt_column:
            stored = required_column(self._row, source.prompt_column, "prompt_column")
        if isinstance(stored, str) and folded(column or "") == "instruction":
            stored = self._with_input(stored)
        if template and not isinstance(stored, list):
            if not self._fields & {"prompt", folded(column or "")}:
                self._unused.add("prompt_column")
            stored = self._fill_template(template, stored)
            template = None
        prompt = read_prompt(stored, self._reading.is_padded, self._ignored, self._images)
        if isinstance(prompt, str):
            return prompt
        if self._unused:
            self._unused -= {folded(key) for message in parsed(stored) for key in message}
        if prompt[-1]["role"] == "assistant":
            self._handle_last_reply(prompt, is_sharegpt="from" in parsed(stored)[-1])
        if template:
            if not (asked := [each for each in prompt if each["role"] == "user"]):
                raise ValueError("prompt_template is for a user's message, and there is none")
            asked[-1]["content"] = self._fill_template(template, asked[-1]["content"])
        return prompt

    def _with_images(self, prompt: Prompt) -> Prompt:
        """Puts a column's images at the prompt's placeholders, or before the first question."""
        text = text_of(prompt)
        column, stored = self._stored_images(text)
        tags = text.count(IMAGE_TAG) if column else 0
        if not (self._images or stored or tags):
            return prompt
        # A template, or taking off the last reply, may have left out a part.
        shown = [self._images[int(each)] for each in IMAGE_MARK.findall(text)]
        if len(shown) != len(self._images):
            raise ValueError("an image of the messages would not be shown exactly once")
        wanted = sum(each is None for each in shown)
        if shown and (wanted == len(stored) or not (wanted or stored != shown)):
            rest = iter(stored)
            self._images = [next(rest) if each is None else each for each in self._images]
            return prompt
        # A long run of tags is a prompt that the model's processor has expanded.
        is_expanded = stored and tags > len(stored) and IMAGE_TAG * 4 in text
        if shown or (tags not in (0, len(stored)) and not is_expanded):
            has = f"the column {column!r} has {counted(len(stored), 'image')}"
            places = counted(wanted if shown else tags, "placeholder")
            raise ValueError(
                f"the prompt has {places} for an image, and {has if column else 'the row has none'}"
                "; give one for each" + ", or set data.image_column" * (not column)
            )
        self._images, marks = stored, (image_mark(str(n)) for n in range(len(stored)))
        if tags == len(stored):
            return with_texts(prompt, lambda each: re.sub(IMAGE_TAG, lambda _: next(marks), each))
        self._places_images = False
        if isinstance(prompt, str):
            return "".join(marks) + prompt
        if not (asked := next((each for each in prompt if each["role"] == "user"), None)):
            raise ValueError("the row's images are for a user's message, and there is none")
        asked["content"] = "".join(marks) + asked["content"]
        return prompt

    def _stored_images(self, text: str) -> tuple[str | None, list[Any]]:
        """The row's column of images, which may be empty, and the images in it."""
        reading, stored = self._reading, None
        if column := self._source.image_column:
            # JSON may leave out the column in a row without images.
            with suppress(ValueError):
                stored = required_column(self._row, column, "image_column")
            self._others.pop(folded(column), None)
        elif column := image_column(
            self._others, text, reading.has_agent or reading.has_custom_reward, self._folder
        ):
            stored = self._others.pop(column)
            if self._others.get("image") == stored or [self._others.get("image")] == stored:
                del self._others["image"]
        else:
            usual = self._columns.keys() - self._ignored
            column = next((each for each in ("images", "image") if each in usual), None)
        if isinstance(stored := parsed(stored), str) and stored.startswith(("[", "{")):
            with suppress(ValueError, SyntaxError, RecursionError):  # pandas wrote bytes into CSV.
                stored = ast.literal_eval(stored)
        images = map(content_of, stored if isinstance(stored, list) else [stored])
        if not (found := [each for each in images if each is not None]):
            self._unused.add("image_column")
        return column, found

    def _with_input(self, instruction: str) -> str:
        """Appends the column `input`, since Alpaca's prompts are in two columns."""
        given = self._others.pop("input", None) if "instruction" not in self._fields else None
        is_empty = given is None or not str(given).strip()
        return instruction if is_empty else f"{instruction}\n\n{given}"

    def _handle_last_reply(self, messages: list[dict[str, Any]], is_sharegpt: bool) -> None:
        """Handles an assistant's last message: keeps it to be continued, or makes it the answer."""
        column, is_named = folded(self._column or ""), bool(self._source.prompt_column)
        if column in names.CONVERSATIONS and len(messages) > 1 and (is_sharegpt or not is_named):
            self._last_message = messages.pop()["content"]
        elif column != "prompt" and not is_named and column in ("messages", *names.CONVERSATIONS):
            raise ValueError(
                "the messages end with an answer; remove it, "
                f'or set data.prompt_column="{column}" to have it continued'
            )

    def _fill_template(self, template: str, prompt: Any) -> str:
        def value(match: re.Match[str]) -> str:
            brace, name = match.groups()
            if not name:
                return brace[0] if brace and "{{" in template else match[0]
            is_prompt = name == "prompt" and prompt
            found = prompt if is_prompt else required_column(self._row, name, "prompt_template")
            if found is None:
                raise ValueError(f"the column {name!r}, which prompt_template names, is empty")
            return str(found)

        if not self._fields:
            raise ValueError('prompt_template fills in no column; name one, as in "Q: {question}"')
        return names.FIELD.sub(value, template)

    def _with_system(self, prompt: Prompt) -> Prompt:
        """Adds a system prompt if there is none: the row's, or else the recipe's."""
        messages, given = as_messages(prompt), self._source.system_prompt
        leading = messages[0]["content"] if messages[0]["role"] in ("system", "developer") else None
        column = next((n for n in _SYSTEM if "".join(_texts(self._others.get(n))).strip()), None)
        stored = self._others[column] if column else None
        if stored and not isinstance(stored, str):
            raise ValueError(
                f"the column {column!r} must be text to be a system prompt; "
                f'if it is not meant as one, set data.ignore_columns=["{column}"]'
            )
        if stored and leading is not None and stored.strip() not in leading:
            raise ValueError(
                f"the column {column!r} and the first message are different system prompts; "
                f'remove one, or set data.ignore_columns=["{column}"]'
            )
        row_has_one = stored or leading is not None
        if given and row_has_one and given.strip() not in (leading or stored or ""):
            self._unused.add("system_prompt")
        # A prompt that was built from the columns may already begin with the system prompt.
        is_there = stored and messages[0]["content"].lstrip().startswith(f"{stored.strip()}\n")
        if leading is not None or is_there or not (system := stored or given):
            return prompt
        if isinstance(prompt, str) and self._reading.chat is False:
            return f"{system}\n\n{prompt}"
        return [{"role": "system", "content": system}, *messages]

    def _tools(self, text: str) -> tuple[dict[str, Any], ...]:
        """The row's tool schemas, or none if the prompt's `text` already lists them all."""
        tools, is_padded = [], self._reading.is_padded
        if not isinstance(stored := self._others.get("tools"), int | float | None):
            if (found := read_tools(stored, is_padded)) is None:
                raise ValueError(
                    f'the column "tools" has {shorten(repr(stored), 60)}, not schemas with a name '
                    "and parameters; if it is not for the model, "
                    'set data.ignore_columns=["tools"]'
                )
            tools += found
        for name in ("functions", "function"):
            # In coding datasets these columns may hold something other than tools.
            found = read_tools(self._others.get(name), is_padded) or []
            if all(each["function"].keys() & {"parameters", "description"} for each in found):
                tools += [each for each in found if each not in tools]
        return () if all(_is_listed(each["function"], text) for each in tools) else tuple(tools)

    def _template_args(self) -> dict[str, Any]:
        stored = self._others.get("chat_template_kwargs")
        if not isinstance(args := parsed(stored) or {}, dict):
            raise ValueError(f"chat_template_kwargs must be a table, not {shorten(repr(args), 60)}")
        return {name: value for name, value in args.items() if value not in (None, "", [])}

    def _check_other_columns(self, text: str) -> None:
        """Refuses columns that the model seems meant to see, and would not."""
        reading, source = self._reading, self._source
        if column := media_column(
            self._others, text, reading.has_agent or reading.has_custom_reward, self._folder
        ):
            raise ValueError(
                f"the column {column!r} has an image, audio or video, which the model would not "
                f'see; to show an image, set data.image_column="{column}"; if it is not for the '
                f'model, set data.ignore_columns=["{column}"]'
            )
        is_bare = self._column not in ("prompt", "messages", *names.CONVERSATIONS)
        if not is_bare or source.prompt_column or source.prompt_template or reading.has_agent:
            return
        for name in _CHOICES + (() if reading.has_custom_reward else _CONTEXTS):
            parts = _texts(parsed(self._others.get(name)), with_numbers=name in _CHOICES)
            if any(_unspaced(each) not in _unspaced(text) for each in parts):
                raise ValueError(
                    f"the model would see the column {self._column!r} without {name!r}; join them "
                    f'as in data.prompt_template="{{{self._column}}}\\n{{{name}}}", '
                    f'or set data.prompt_column="{self._column}"'
                )


def _texts(value: Any, with_numbers: bool = False) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        value = [str(e) if with_numbers and type(e) in (int, float) else e for e in value]
        return [text for each in value for text in _texts(each, with_numbers)]
    return [value] if isinstance(value, str) else []


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _is_listed(function: dict[str, Any], text: str) -> bool:
    """Whether the text has the tool's name, description and parameters."""
    schema = function.get("parameters")
    parameters = schema.get("properties") or () if isinstance(schema, dict) else ()
    words = [function["name"], str(function.get("description") or f'"{function["name"]}"')]
    return all(each in text or json.dumps(each) in text for each in [*words, *parameters])
