"""A row's right answer: its column, and the result of a worked solution."""

import re
from typing import Any

from tailrace.rollout.data.names import ANSWERS, VAGUE_ANSWERS, VERL_ANSWER, Row, look_up, named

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
