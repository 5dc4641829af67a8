"""The built-in rewards `math`, `exact` and `last_number`, which read what follows the reasoning."""

import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from numbers import Real
from typing import Any

from tailrace.core.errors import shorten
from tailrace.core.records import Sample
from tailrace.rollout.agents.calls import REASONING, opened_reasoning

# In gpt-oss's format, tool calls may follow the reasoning, and the answer has a channel of its own.
_REASONING_MARKS = REASONING | {"<|channel|>analysis<|message|>": "<|channel|>final<|message|>"}
_OPENING = re.compile("|".join(map(re.escape, _REASONING_MARKS)))
_CLOSING = re.compile("|".join(map(re.escape, _REASONING_MARKS.values())))
_NUMBER = re.compile(
    r"(?:-[$]?)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?"
)
# Before a number, this makes it the end of a larger expression: 1/2, 2^5, 61_8, a root or fraction.
_OPERATOR = re.compile(r"(?:[\d)}]\s*/|[\^√]|(?<=\w)_|\\?sqrt|\\[dt]?frac|\}\{)[\s{(]*\Z")
_QUOTED = r"""(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)')"""
_LIST_AS_TEXT = re.compile(rf"(?:array\()?\[\s*(?:{_QUOTED}[\s,]*+)+\](?:, dtype=\S+)?\)?")


def math_score(text: str, answer: Any) -> float:
    """1.0 if the final answer in `text` equals `answer` mathematically, else 0.0.

    `answer` is a number, an expression, a worked solution that ends in one, or a list of these, of
    which any is accepted. Only what follows the reasoning in `text` is read.
    """
    return _math_score(_after_reasoning(text), answer, may_guess=True)


def math_reward(sample: Sample) -> float:
    # The last expression of a text that was cut off is not its answer.
    return _math_score(answer_text(sample), sample.answer, may_guess=sample.finished)


def _math_score(text: str, answer: Any, may_guess: bool) -> float:
    # Imported here because it takes a second, and the other rewards do not need it.
    from tailrace.rollout.rewards.math.grading import is_right

    golds = [_after_reasoning(_as_text(each)).strip() for each in _accepted_answers(answer)]
    return float(any(is_right(text, gold, may_guess) for gold in golds if gold))


def exact_reward(sample: Sample) -> float:
    # Text that looks like a list may itself be the expected answer.
    answers = (
        [sample.answer] if isinstance(sample.answer, str) else _accepted_answers(sample.answer)
    )
    spellings = set(map(_as_text, answers))
    # A column of whole numbers with a missing value is saved as floats, such as 7.0.
    spellings |= {str(int(e)) for e in answers if isinstance(e, float) and e.is_integer()}
    has_reasoning = any(_after_reasoning(each) != each for each in spellings)
    return float((sample.text if has_reasoning else answer_text(sample)).strip() in spellings)


def last_number_reward(sample: Sample) -> float:
    """1.0 if the answer was not cut off and its last number is right."""
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!)(?=\d)", ",", answer_text(sample))
    numbers = list(_NUMBER.finditer(text := text.replace("\N{MINUS SIGN}", "-")))
    if not sample.finished or not numbers:
        return 0.0
    start, number = numbers[-1].start(), _as_number(numbers[-1][0])
    if number is None or _OPERATOR.search(text[max(0, start - 80) : start]):
        return 0.0
    return float(number in map(_as_number, _accepted_answers(sample.answer)))


def _accepted_answers(answer: Any) -> list[Any]:
    """The accepted answers: a list's items, also if it was saved as text, or the one value."""
    if isinstance(answer, str) and _LIST_AS_TEXT.fullmatch(answer.strip()):
        quoted = re.findall(_QUOTED, answer.rpartition("]")[0])
        return [re.sub(r"""\\(?:u([0-9a-f]{4})|([\\'"]))""", _unescaped, a or b) for a, b in quoted]
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    return list(answer) if isinstance(answer, list | tuple) else [answer]


def _unescaped(escape: re.Match[str]) -> str:
    return escape[2] or chr(int(escape[1], 16))


def _as_text(answer: Any) -> str:
    if isinstance(answer, bool) or not isinstance(answer, int | float | Decimal):
        return str(answer).strip()
    # str() would write 1e-07, and refuse an integer of thousands of digits.
    return f"{Decimal(str(answer) if isinstance(answer, float) else answer):f}"


def _as_number(answer: Any) -> Decimal | None:
    text = re.sub(r"\\?\$|,(?=\d{3}(?!\d))", "", _as_text(answer)).replace("\N{MINUS SIGN}", "-")
    try:
        number = Decimal(text)
    except InvalidOperation:
        return None
    return number if number.is_finite() and "_" not in text else None


BUILT_IN: dict[str, Callable[[Sample], float]] = {
    "math": math_reward,
    "exact": exact_reward,
    "last_number": last_number_reward,
}


def answer_problem(name: str, answer: Any) -> str | None:
    """Why the built-in reward `name` could never match this expected answer, or None."""
    if name not in BUILT_IN:
        return None
    answers = [answer] if name == "exact" and isinstance(answer, str) else _accepted_answers(answer)
    return next(
        filter(None, (_single_answer_problem(name, each) for each in answers or [None])), None
    )


def _single_answer_problem(name: str, answer: Any) -> str | None:
    is_plain = isinstance(answer, str | Real | Decimal)
    if not is_plain or answer != answer or not _as_text(answer):
        return (
            f'the reward {name} needs an "answer" column with text, a number or a list of them; '
            "set data.answer_column to use another column"
        )
    if re.fullmatch(r"NaN|#N/A|#[A-Z/0]+[!?]", _as_text(answer)):
        return f"the answer is {answer}, which a spreadsheet writes for a missing value"
    if name == "last_number" and _as_number(answer) is None:
        return f"the reward {name} needs a number as the answer, not {shorten(repr(answer), 40)}"
    return None


def _after_reasoning(text: str, is_open: bool = False) -> str:
    """The text after the last mark that closes reasoning, or nothing if reasoning is left open.

    `is_open` says that the text begins inside reasoning.
    """
    *thoughts, rest = _CLOSING.split(text)
    return "" if _OPENING.search(rest) or (is_open and not thoughts) else rest


def answer_text(sample: Sample) -> str:
    """The sample's text after its reasoning, which the prompt may have opened."""
    is_open = bool(opened_reasoning(sample.prompt_text))
    last = sample.prompt[-1] if isinstance(sample.prompt, list) and sample.prompt else {}
    if last.get("role") == "assistant" and sample.turns == 1:  # The model continues it.
        is_open |= not _after_reasoning(f"{last.get('content')} ")
    raw = sample.raw_text or sample.text
    rest = _after_reasoning(raw, is_open)
    if rest == raw:
        return sample.text
    return rest if raw == sample.text else _without_special_tokens(rest, sample.text)


def _without_special_tokens(raw: str, text: str) -> str:
    """`raw` without its special tokens, which are the marks that the decoded `text` lacks."""
    marks = set(re.findall(r"<[^<>\s]+>|\[/?[A-Z_]+\]", raw))
    for mark in (each for each in marks if each not in text):
        raw = raw.replace(mark, "")
    return raw
