"""The names that datasets give their columns, and looking a column up by name."""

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
