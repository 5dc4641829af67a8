"""A row's right answer: its column, and the result of a worked solution."""

import re
from functools import lru_cache
from typing import Any

from tailrace.core.errors import shorten, suggestion

# The names that datasets give their columns, and looking a column up by name.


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
VAGUE_ANSWERS = ("answers", "golden_answers", "gold", "target", "label", "reference", "output")
"""They count only in a row that has none of `ANSWERS`, not even an empty one."""

# Rewards find these in lower case, however the file spells them.
_RESPELLED = {*USUAL_PROMPTS, VERL_ANSWER, "answer", "ground_truth", "solution"}
_RESPELLED |= {"reward_model", "data_source", "extra_info"}
FIELD = re.compile(r"(\{\{|\}\})|\\[A-Za-z]{2,}(?:\{\w*\})+|\{([^\W\d][\w. -]*)\}")
"""In a prompt template: a doubled brace, a LaTeX command such as \\boxed{answer}, or a column."""


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """ "Final Answer" is final_answer."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def fields_of(template: str | None) -> list[str]:
    """The columns that a prompt template fills in."""
    return [name for _, name in FIELD.findall(template or "") if name]


def add_usual_spellings(row: Row) -> None:
    odd = [key for key in row if key not in _RESPELLED and key.strip().lower() in _RESPELLED]
    names = [key.strip().lower() for key in odd]
    for key, name in zip(odd, names, strict=True):
        if name not in row and names.count(name) > 1:
            raise ValueError(f"several columns could be {name!r}; name one exactly so")
        row.setdefault(name, row[key])


def by_folded_name(row: Row) -> Row:
    """Of two columns that are spelled alike, the one in lower case."""
    return {name: row.get(name, value) for key, value in row.items() if (name := folded(key))}


def look_up(value: Any, name: str, missing: Any = None) -> Any:
    """Dots lead into nested values. Another letter case will do if only one column has it."""
    if not isinstance(value, dict):
        return missing
    if name in value:
        return value[name]
    if len(alike := [key for key in value if str(key).strip().lower() == name.lower()]) == 1:
        return value[alike[0]]
    head, dot, rest = name.partition(".")
    return look_up(look_up(value, head), rest, missing) if dot else missing


def named(row: Row, name: str, setting: str) -> Any:
    """The column that a setting names. Raises ValueError without it."""
    if (value := look_up(row, name, ...)) is ...:
        hint = suggestion(name, row) or f"; it has {listed(row)}"
        raise ValueError(f"no column {name!r}, which {setting} names{hint}")
    return value


def listed(row: Row) -> str:
    return shorten(", ".join(row), 120) or "none"


_LAST_LINE = re.compile(r"(?:^|\s)####(.+)\s*\Z")  # As in GSM8K.
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+([^\s${}]+?)(?=\.?(?:[\s$]|\Z)))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}")


def find_answer(row: Row, columns: Row, setting: str | None, last_message: str | None) -> Any:
    """`columns` is the row by folded names, and `last_message` what ended its conversation."""
    if setting:
        return _result(named(row, setting, "answer_column"), setting.lower() == "solution")
    if (stored := look_up(row, VERL_ANSWER)) is not None:
        return stored  # verl's functions get their column as it is.
    names = [name for name in ANSWERS if name in columns]
    if not names and last_message:
        return _result(last_message, True)
    for name in names or VAGUE_ANSWERS:
        if columns.get(name) is not None:
            return _result(columns[name], name == "solution")
    return None


def _result(answer: Any, is_worked: bool) -> Any:
    """Text with several different boxes stays whole: only its reward can say which count."""
    if not isinstance(answer, str):
        return answer
    if last_line := _LAST_LINE.search(answer):
        return last_line[1].strip()
    boxes = {_content(answer, each) for each in _BOX.finditer(answer)}
    if len(boxes) != 1 or not (box := boxes.pop()):
        return answer
    return box if is_worked or _WORD.search(answer.replace(box, "")) else answer


def _content(text: str, box: re.Match[str]) -> str | None:
    if box[1]:
        return box[1]
    depth = 1
    for brace in _BRACE.finditer(text, box.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[box.end() : brace.start()].strip()
    return None
