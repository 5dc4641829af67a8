"""Finding a row's prompt, answer and source, under the names that verl, TRL and AReaL use."""

import re
from dataclasses import dataclass
from typing import Any

from tailrace.core.config import Source
from tailrace.core.errors import shorten, suggestion
from tailrace.core.records import Prompt

Row = dict[str, Any]

_PROMPTS = ("prompt", "messages", "question")
_ANSWERS = ("reward_model.ground_truth", "answer", "ground_truth", "solution")
_KNOWN = frozenset([*_PROMPTS, *_ANSWERS, "reward_model", "data_source", "extra_info"])
_ROLES = ("system", "user", "assistant", "tool")
_WORKED = re.compile(r"(?:^|\s)####(.+)\s*\Z")  # The last line of a solution in GSM8K.
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\{['"](role|content)['"]:""")
# A doubled brace, a LaTeX command such as \boxed{answer}, or a column.
_FIELD = re.compile(r"(\{\{|\}\})|\\[A-Za-z]{2,}(?:\{\w*\})+|\{([^\W\d][\w. -]*)\}")


@dataclass(frozen=True, slots=True)
class Item:
    row: Row
    prompt: Prompt
    answer: Any
    source: str | None
    is_raw: bool = False
    """The prompt is text that goes to the model as it is, without the chat template."""
    tools: tuple[dict[str, Any], ...] = ()
    """The schemas that the row itself shows to the model."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        return as_messages(self.prompt)

    @property
    def question(self) -> str:
        """The part of the prompt that a person would want to see."""
        return str(self.messages[-1].get("content"))


def as_messages(prompt: Prompt) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def read_item(row: Any, source: Source, chat: bool) -> Item:
    """Raises ValueError, with the problem in words."""
    if not isinstance(row, dict):
        raise ValueError(f"a JSON {type(row).__name__}; write one object a line")
    _add_usual_spellings(row)
    prompt = _prompt(row, source, chat)
    row.setdefault("prompt", prompt)
    # verl's functions get their column as it is.
    as_stored = not source.answer_column and _look_up(row, _ANSWERS[0]) is not None
    if source.answer_column:
        answer = _named(row, source.answer_column, "answer_column")
    else:
        found = (_look_up(row, name) for name in _ANSWERS)
        answer = next((each for each in found if each is not None), None)
    if isinstance(answer, str) and not as_stored and (worked := _WORKED.search(answer)):
        answer = worked[1].strip()
    origin = row.get("data_source")
    if source.source_column:
        origin = _named(row, source.source_column, "source_column")
    return Item(row, prompt, answer, source.name if origin is None else shorten(str(origin), 100))


def _add_usual_spellings(row: Row) -> None:
    odd = [key for key in row if key not in _KNOWN and key.strip().lower() in _KNOWN]
    names = [key.strip().lower() for key in odd]
    for key, name in zip(odd, names, strict=True):
        if name not in row and names.count(name) > 1:
            raise ValueError(f"several columns could be {name!r}; name one exactly so")
        row.setdefault(name, row[key])


def _look_up(value: Any, name: str, missing: Any = None) -> Any:
    """Dots lead into nested values. Another letter case will do if only one column has it."""
    if not isinstance(value, dict):
        return missing
    if name in value:
        return value[name]
    if len(alike := [key for key in value if str(key).strip().lower() == name.lower()]) == 1:
        return value[alike[0]]
    head, dot, rest = name.partition(".")
    return _look_up(_look_up(value, head), rest, missing) if dot else missing


def _named(row: Row, name: str, setting: str) -> Any:
    if (value := _look_up(row, name, ...)) is ...:
        hint = suggestion(name, row) or f"; it has {_listed(row)}"
        raise ValueError(f"no column {name!r}, which {setting} names{hint}")
    return value


def _listed(row: Row) -> str:
    return shorten(", ".join(row), 120) or "none"


def _prompt(row: Row, source: Source, chat: bool) -> Prompt:
    present = [name for name in _PROMPTS if name in row]
    column = source.prompt_column or next(
        (name for name in present if row[name] is not None), present[0] if present else None
    )
    if column is None and not source.prompt_template:
        raise ValueError(f'no "prompt" column; it has {_listed(row)}; set data.prompt_column')
    prompt = None if column is None else _named(row, column, "prompt_column")
    if source.prompt_template and not isinstance(prompt, list):
        prompt = _fill(source.prompt_template, row, prompt)
    prompt = _checked(prompt)
    if isinstance(prompt, list):
        if column == "messages" and not source.prompt_column and prompt[-1]["role"] == "assistant":
            raise ValueError(
                "the messages end with an answer; remove it, "
                'or set data.prompt_column="messages" to have it continued'
            )
        for message in [each for each in prompt if each["role"] == "user"][-1:]:
            if source.prompt_template:
                message["content"] = _fill(source.prompt_template, row, message["content"])
    return _with_system(prompt, source.system_prompt, chat)


def _with_system(prompt: Prompt, system: str | None, chat: bool) -> Prompt:
    if not system or as_messages(prompt)[0]["role"] == "system":
        return prompt
    if isinstance(prompt, str) and not chat:
        return f"{system}\n\n{prompt}"
    return [{"role": "system", "content": system}, *as_messages(prompt)]


def _fill(template: str, row: Row, prompt: Any) -> str:
    def value(match: re.Match[str]) -> str:
        brace, name = match.groups()
        if not name:
            return brace[0] if brace and "{{" in template else match[0]
        found = prompt if name == "prompt" and prompt else _named(row, name, "prompt_template")
        if found is None:
            raise ValueError(f"the column {name!r}, which prompt_template names, is empty")
        return str(found)

    if not any(name for _, name in _FIELD.findall(template)):
        raise ValueError('prompt_template fills in no column; name one as in "Solve: {question}"')
    return _FIELD.sub(value, template)


def _checked(prompt: Any) -> Prompt:
    if isinstance(prompt, str):
        if not prompt.strip():
            raise ValueError("the prompt is empty")
        if _MESSAGES_AS_TEXT.match(prompt):
            raise ValueError("the prompt is messages that were saved as text; save them as a list")
        return prompt
    if not (isinstance(prompt, list) and prompt and all(map(is_message, prompt))):
        raise ValueError(
            'the prompt must be text or a list of messages with "role" and "content", '
            f"not {'empty' if prompt is None else shorten(repr(prompt), 60)}"
        )
    # Many templates leave out a message whose role they do not know, without a word.
    for role in (message["role"] for message in prompt):
        if role not in _ROLES and (meant := role.strip(" .").lower()) in _ROLES:
            raise ValueError(f'the role {role!r} must be written "{meant}"')
    return list(map(plain_message, prompt))


def is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str | list) or bool(message.get("tool_calls")))
    )


def plain_message(message: dict[str, Any]) -> dict[str, Any]:
    """A copy with text as its content, and without the nulls that Parquet fills in."""
    content = message.get("content") or ""
    if isinstance(content, list):
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise ValueError("a message has a part that is not text")
        content = "".join(part["text"] for part in content)
    kept = {key: value for key, value in message.items() if value is not None and value != []}
    return kept | {"content": content}
