"""The names that datasets give their columns, and finding a row's columns and answer by them."""

import re
from functools import lru_cache
from typing import Any

from tailrace.core.errors import shorten, suggestion

Row = dict[str, Any]

USUAL_PROMPTS = ("prompt", "messages", "question")
CONVERSATIONS = ("conversations", "conversation")
QUESTIONS = ("question", "problem", "query", "problem_statement", "question_content")
PROMPTS = (*USUAL_PROMPTS, *CONVERSATIONS, *QUESTIONS[1:], "instruction", "input", "inputs")
VERL_ANSWER = "reward_model.ground_truth"
ANSWERS = (
    *("answer", "ground_truth", "expected_answer", "final_answer", "gt_answer", "gold_answer"),
    *("correct_answer", "reference_answer", "solution"),
)
FALLBACK_ANSWERS = ("answers", "golden_answers", "gold", "target", "label", "reference", "output")
"""Used only in a row that has no column of `ANSWERS`, not even an empty one."""

# Rewards get these columns in lower case, however the file spells them.
_STANDARD = {*USUAL_PROMPTS, VERL_ANSWER, "answer", "ground_truth", "solution"}
_STANDARD |= {"reward_model", "data_source", "extra_info"}
FIELD = re.compile(r"(\{\{|\}\})|\\[A-Za-z]{2,}(?:\{\w*\})+|\{([^\W\d][\w. -]*)\}")
"""Matches a template's doubled brace, LaTeX command such as \\boxed{answer}, or column."""
_GSM8K_RESULT = re.compile(r"(?:^|\s)####(.+)\s*\Z")
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+([^\s${}]+?)(?=\.?(?:[\s$]|\Z)))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}")


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """A name in lower case and with underscores: "Final Answer" becomes final_answer."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def fields_of(template: str | None) -> list[str]:
    """The columns that a prompt template fills in."""
    return [name for _, name in FIELD.findall(template or "") if name]


def add_lower_case_columns(row: Row) -> None:
    """Adds to `row` a lower-case copy of each standard column, such as "prompt" for "Prompt"."""
    odd = [key for key in row if key not in _STANDARD and key.strip().lower() in _STANDARD]
    names = [key.strip().lower() for key in odd]
    for key, name in zip(odd, names, strict=True):
        if name not in row and names.count(name) > 1:
            raise ValueError(f"several columns could be {name!r}; give one exactly that name")
        row.setdefault(name, row[key])


def by_folded_name(row: Row) -> Row:
    """The row with folded keys. If two keys fold alike, one that is already folded wins."""
    return {name: row.get(name, value) for key, value in row.items() if (name := folded(key))}


def look_up(value: Any, name: str, missing: Any = None) -> Any:
    """The value under `name`. Dots lead into nested values; case is ignored if unambiguous."""
    if not isinstance(value, dict):
        return missing
    if name in value:
        return value[name]
    if len(alike := [key for key in value if str(key).strip().lower() == name.lower()]) == 1:
        return value[alike[0]]
    head, dot, rest = name.partition(".")
    return look_up(look_up(value, head), rest, missing) if dot else missing


def required_column(row: Row, name: str, setting: str) -> Any:
    """The value of the column that a setting names. Raises ValueError if the row lacks it."""
    if (value := look_up(row, name, ...)) is ...:
        hint = suggestion(name, row) or f"; it has {column_list(row)}"
        raise ValueError(f"no column {name!r}, which {setting} names{hint}")
    return value


def column_list(row: Row) -> str:
    return shorten(", ".join(row), 120) or "none"


def find_answer(row: Row, columns: Row, setting: str | None, last_message: str | None) -> Any:
    """The row's expected answer, or None if it has none.

    `columns` is the row by folded names, `setting` the recipe's `answer_column`, and
    `last_message` the assistant's message that ended the row's conversation.
    """
    if setting:
        stored = required_column(row, setting, "answer_column")
        return _result(stored, setting.lower() == "solution")
    if (stored := look_up(row, VERL_ANSWER)) is not None:
        return stored  # verl's functions get their column as it is.
    names = [name for name in ANSWERS if name in columns]
    if not names and last_message:
        return _result(last_message, True)
    for name in names or FALLBACK_ANSWERS:
        if columns.get(name) is not None:
            return _result(columns[name], name == "solution")
    return None


def _result(answer: Any, is_worked: bool) -> Any:
    """The result in a worked solution. Text with several different boxes is returned whole."""
    if not isinstance(answer, str):
        return answer
    if last_line := _GSM8K_RESULT.search(answer):
        return last_line[1].strip()
    contents = (each[1] or brace_content(answer, each.end()) for each in _BOX.finditer(answer))
    boxes = {each and each.strip() for each in contents}
    if len(boxes) != 1 or not (box := boxes.pop()):
        return answer
    return box if is_worked or _WORD.search(answer.replace(box, "")) else answer


def brace_content(text: str, start: int) -> str | None:
    """The text from `start`, just after a "{", to its matching "}". None if that is missing."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()]
    return None
